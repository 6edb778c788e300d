//! Switches to the root disk at boot, and flushes the disks before the machine stops.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, chroot};
use std::path::Path;
use std::{env, fs, io};

use tallyvm_protocol::HOST_FILES;

use crate::ffi::{self, MS_BIND, MS_MOVE, MS_RDONLY, MS_REMOUNT, MS_SILENT};
use crate::mounts;
use crate::sys::{self, context};

const ROOT_DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/.tallyvm-root";
/// The directories that every root needs, with their permissions.
const DIRECTORIES: [(&str, u32); 5] = [
    ("dev", 0o755),
    ("etc", 0o755),
    ("proc", 0o555),
    ("sys", 0o555),
    ("tmp", 0o1777),
];

/// Makes the root disk `/`, with the old root at [`HOST_FILES`].
pub fn switch_root(is_read_only: bool) -> io::Result<()> {
    fs::create_dir(NEW_ROOT)?;
    mount_root_disk(if is_read_only { MS_RDONLY } else { 0 })?;
    fs::create_dir(HOST_FILES)?;
    sys::mount("/", HOST_FILES, "", MS_BIND, "")?;
    add_missing_directories(is_read_only).map_err(context(
        "cannot add /dev, /etc, /proc, /sys and /tmp to the root disk",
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

/// Tries each file system type that the kernel has, as the kernel does when it mounts a root.
fn mount_root_disk(flags: u64) -> io::Result<()> {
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
        match sys::mount(ROOT_DISK, NEW_ROOT, kind, flags | MS_SILENT, "") {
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
         that this kernel has: {kinds:?}"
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
