//! Sets up a guest whose root file system is a disk, or a shared directory that stands in for one.
//!
//! Nothing is copied onto the disk, and nothing on it is hidden. The host's files are under
//! [`HOST_FILES`], and a program from the host runs with its own loader and libraries from there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tallyvm_protocol::{Frames, HOST_FILES, Kind};

use crate::bundle::Bundle;
use crate::environment::{STANDARD_PATH, join_paths, standard_environment};
use crate::error::{Error, Result};
use crate::layout::{self, LAST_LIBRARY_DIRECTORIES};
use crate::setup;

/// A disk that becomes the guest's root file system, in place of the initramfs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RootDisk {
    /// Whether the guest mounts the disk read-only.
    pub is_read_only: bool,
    /// The tag of a shared directory to use in place of the first disk.
    pub share_tag: Option<String>,
}

/// Adds the frames that switch to the disk, and then those that set the programs up.
pub fn prepare(
    frames: &mut Frames,
    bundle: &mut Bundle,
    programs: &[OsString],
    disk: &RootDisk,
) -> Result<()> {
    let access = if disk.is_read_only { "ro" } else { "rw" };
    let tag = disk.share_tag.as_deref().unwrap_or_default();
    frames.add(Kind::SwitchRoot, [access, tag]);
    for name in programs {
        add_program(frames, bundle, name)?;
    }
    setup::add_paths(frames, &bundle.tree, path_after_switch);
    setup::add_environment(frames, standard_environment(&[]));
    Ok(())
}

/// The agent looks for the program on the disk first, and falls back on the host's copy.
fn add_program(frames: &mut Frames, bundle: &mut Bundle, name: &OsStr) -> Result<()> {
    let candidates = candidates_on_disk(bundle, name);
    let may_be_on_disk = !candidates.is_empty();
    let host_copy = match bundle.add_program(name) {
        Ok(path) => Some(path),
        Err(Error::ProgramNotFound(_) | Error::ProgramCannotRun { .. }) if may_be_on_disk => None,
        Err(error) => return Err(error),
    };
    for path in candidates {
        frames.add(Kind::Candidate, [path]);
    }
    if let Some(program) = &host_copy
        && let Some(loader) = bundle.loader_of(program)
    {
        let loader = path_after_switch(loader).into_os_string();
        frames.add(Kind::Loader, [loader, library_path(bundle)]);
    }
    // It is absolute, because the guest may get another working directory.
    let path = host_copy.map(|it| path_after_switch(&bundle.tree.working_directory.join(it)));
    let path = path.unwrap_or_default();
    frames.add(Kind::Program, [name, path.as_os_str()]);
    Ok(())
}

/// Returns the paths at which the disk might have the program.
fn candidates_on_disk(bundle: &Bundle, name: &OsStr) -> Vec<PathBuf> {
    if Path::new(name).is_absolute() {
        vec![name.into()]
    } else if name.as_bytes().contains(&b'/') || bundle.is_in_working_directory(name) {
        Vec::new()
    } else {
        STANDARD_PATH.map(|it| Path::new(it).join(name)).into()
    }
}

/// Returns the list of directories in which the host's loader finds the host's libraries.
fn library_path(bundle: &Bundle) -> OsString {
    let found = bundle.libraries.directories.iter();
    let mut directories: Vec<_> = found.map(|it| path_after_switch(it)).collect();
    directories.push(path_after_switch(Path::new(LAST_LIBRARY_DIRECTORIES[0])));
    join_paths(&directories)
}

/// Returns where a path of the initramfs is once the disk is the root.
///
/// The mounts and the working directory move along, so paths under a mount point and relative
/// paths stay as they are.
fn path_after_switch(path: &Path) -> PathBuf {
    match path.strip_prefix("/") {
        Ok(rest) if !layout::is_under_mount_point(path) => Path::new(HOST_FILES).join(rest),
        _ => path.into(),
    }
}
