//! Mounts the directories that the host shares.

use std::path::Path;
use std::{env, fs, io};

use crate::ffi::MS_RDONLY;
use crate::sys::{self, context};

pub fn mount(tag: &str, target: &Path, is_read_only: bool) -> io::Result<()> {
    let action = format!("cannot make the directory {target:?} for a share");
    fs::create_dir_all(target).map_err(context(&action))?;
    let flags = if is_read_only { MS_RDONLY } else { 0 };
    let action = "cannot mount a shared directory, for which the kernel needs CONFIG_VIRTIO_FS";
    sys::mount(tag, target, "virtiofs", flags, "").map_err(context(action))
}

/// Mounts a share that may cover the working directory, and then enters that anew.
pub fn mount_over_working_directory(
    tag: &str,
    target: &Path,
    is_read_only: bool,
) -> io::Result<()> {
    let directory = env::current_dir()?;
    mount(tag, target, is_read_only)?;
    let action = format!("cannot enter the working directory {directory:?}");
    fs::create_dir_all(&directory)
        .and_then(|()| env::set_current_dir(&directory))
        .map_err(context(&action))
}
