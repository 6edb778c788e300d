//! Mounts the root disk, and flushes the disks before the machine stops.

use std::path::Path;
use std::{fs, io};

use crate::ffi::{self, MS_RDONLY, MS_REMOUNT, MS_SILENT};
use crate::sys::{self, context};

const ROOT_DISK: &str = "/dev/vda";

/// Tries each file system type that the kernel has, as the kernel does when it mounts a root.
pub fn mount_root_disk(target: &str, is_read_only: bool) -> io::Result<()> {
    let flags = if is_read_only { MS_RDONLY } else { 0 };
    if !Path::new(ROOT_DISK).exists() {
        return Err(io::Error::other(
            "the root disk needs CONFIG_VIRTIO_BLK built in",
        ));
    }
    let list = fs::read_to_string("/proc/filesystems")?;
    // Those that need no device start with "nodev", and the others with a tab.
    let kinds: Vec<_> = list
        .lines()
        .filter_map(|line| line.strip_prefix('\t'))
        .collect();
    for kind in &kinds {
        match sys::mount(ROOT_DISK, target, kind, flags | MS_SILENT, "") {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                return Err(io::Error::other(
                    "cannot mount the root disk read-only, as it was not unmounted cleanly; \
                     check the image with fsck, or run it once writable",
                ));
            }
            result => return result.map_err(context("cannot mount the root disk")),
        }
    }
    Err(io::Error::other(format!(
        "cannot mount the root disk; give an image with no partition table, and a file system \
         that this kernel has: {kinds:?}. A container image needs CONFIG_EROFS_FS"
    )))
}

/// Writes out cached data and closes each journal. Every other process must be gone, because a file
/// that is open for writing prevents the remount.
pub fn sync_and_remount_read_only() {
    ffi::sync();
    let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
    let on_disks = mounts.lines().filter(|line| line.starts_with("/dev/"));
    for target in on_disks.filter_map(|line| line.split(' ').nth(1)) {
        // If this fails, the data has been synced all the same.
        _ = sys::mount("", target, "", MS_REMOUNT | MS_RDONLY, "");
    }
}
