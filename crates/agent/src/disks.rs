//! Moves onto the root disk, and leaves the disks clean.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, chroot};
use std::path::Path;
use std::{env, fs, io};

use crate::mounts;
use crate::protocol::HOST_FILES;
use crate::sys::{self, MS_BIND, MS_MOVE, MS_RDONLY, MS_REMOUNT, MS_SILENT, because};

const ROOT_DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/.tallyvm-root";
/// What every root needs, with its permissions.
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
    add_missing_directories(is_read_only).map_err(because(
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

/// Tries each file system of the kernel's, as the kernel itself would.
fn mount_root_disk(flags: u64) -> io::Result<()> {
    if !Path::new(ROOT_DISK).exists() {
        return Err(io::Error::other(
            "the root disk needs CONFIG_VIRTIO_BLK built in",
        ));
    }
    let list = fs::read_to_string("/proc/filesystems")?;
    let kinds = Vec::from_iter(list.lines().filter_map(|line| line.strip_prefix('\t')));
    for kind in &kinds {
        match sys::mount(ROOT_DISK, NEW_ROOT, kind, flags | MS_SILENT, "") {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                return Err(io::Error::other(
                    "cannot mount the root disk read-only, as it was not unmounted cleanly; \
                     check the image with fsck, or run it once writable",
                ));
            }
            result => return result.map_err(because("cannot mount the root disk")),
        }
    }
    Err(io::Error::other(format!(
        "cannot mount the root disk; give an image with no partition table, and a file system \
         that this kernel has: {kinds:?}"
    )))
}

/// Writes out all that is cached and closes each journal. No other process may be left.
pub fn settle() {
    sys::sync();
    let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
    let on_disks = mounts.lines().filter(|line| line.starts_with("/dev/"));
    for place in on_disks.filter_map(|line| line.split(' ').nth(1)) {
        // Its data is safe either way.
        _ = sys::mount("", place, "", MS_REMOUNT | MS_RDONLY, "");
    }
}
