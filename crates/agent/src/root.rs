//! Switches from the initramfs to the guest's real root.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, chroot};
use std::path::Path;
use std::{env, fs, io};

use tallyvm_protocol::HOST_FILES;

use crate::ffi::{MS_BIND, MS_MOVE};
use crate::sys::{self, context};
use crate::{disks, memory, mounts, shares};

const NEW_ROOT: &str = "/.tallyvm-root";
/// Holds an overlay's layers.
const LAYERS: &str = "/.tallyvm-layers";
/// The directories that every root needs, with their permissions.
const DIRECTORIES: [(&str, u32); 5] = [
    ("dev", 0o755),
    ("etc", 0o755),
    ("proc", 0o555),
    ("sys", 0o555),
    ("tmp", 0o1777),
];

/// Makes the root disk `/`, or the shared directory with this tag. The old root stays in view at
/// [`HOST_FILES`]. `access` is `ro`, `rw`, or `overlay` to keep all changes in memory.
pub fn switch(access: &str, share_tag: &str) -> io::Result<()> {
    let is_read_only = access == "ro";
    fs::create_dir(NEW_ROOT)?;
    if access == "overlay" {
        mount_overlay(share_tag)?;
    } else {
        mount_source(share_tag, NEW_ROOT, is_read_only)?;
    }
    fs::create_dir(HOST_FILES)?;
    sys::mount("/", HOST_FILES, "", MS_BIND, "")?;
    add_missing_directories(is_read_only).map_err(context(
        "cannot add /dev, /etc, /proc, /sys and /tmp to the root",
    ))?;
    for directory in ["/dev", "/proc", "/sys"] {
        sys::mount(directory, format!("{NEW_ROOT}{directory}"), "", MS_MOVE, "")?;
    }
    env::set_current_dir(NEW_ROOT)?;
    sys::mount(".", "/", "", MS_MOVE, "")?;
    chroot(".")?;
    if is_read_only {
        mounts::make_scratch_directories_writable();
    }
    Ok(())
}

fn mount_source(share_tag: &str, target: &str, is_read_only: bool) -> io::Result<()> {
    if share_tag.is_empty() {
        disks::mount_root_disk(target, is_read_only)
    } else {
        shares::mount(share_tag, Path::new(target), is_read_only)
    }
}

fn mount_overlay(share_tag: &str) -> io::Result<()> {
    fs::create_dir(LAYERS)?;
    sys::mount("tmpfs", LAYERS, "tmpfs", 0, &memory::tmpfs_limits(LAYERS))
        .map_err(context("cannot make the root writable (CONFIG_TMPFS)"))?;
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| format!("{LAYERS}/{name}"));
    for directory in [&lower, &upper, &work] {
        fs::create_dir(directory)?;
    }
    mount_source(share_tag, &lower, true)?;
    // Without redirects, a directory of the lower layer could not be renamed.
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=on");
    sys::mount("overlay", NEW_ROOT, "overlay", 0, &options)
        .map_err(context("cannot make the root writable (CONFIG_OVERLAY_FS)"))
}

fn add_missing_directories(is_read_only: bool) -> io::Result<()> {
    let root = Path::new(NEW_ROOT);
    let mut missing = DIRECTORIES.to_vec();
    missing.retain(|(name, _)| root.join(name).symlink_metadata().is_err());
    let add = || {
        for (name, mode) in &missing {
            fs::create_dir(root.join(name))?;
            fs::set_permissions(root.join(name), Permissions::from_mode(*mode))?;
        }
        Ok(())
    };
    if is_read_only && !missing.is_empty() {
        mounts::add_to_read_only_directory(root, add)
    } else {
        add()
    }
}
