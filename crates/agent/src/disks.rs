//! Moves onto the root disk, and leaves the disks clean.

use std::os::unix::fs::chroot;
use std::path::Path;
use std::{env, fs, io};

use crate::protocol::HOST_FILES;
use crate::sys::{self, MS_BIND, MS_MOVE, MS_RDONLY, MS_REMOUNT, MS_SILENT, because};

const ROOT_DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/.tallyvm-root";

/// Makes the root disk `/`, with the old root at [`HOST_FILES`].
pub fn switch_root(is_read_only: bool) -> io::Result<()> {
    fs::create_dir(NEW_ROOT)?;
    mount_root_disk(if is_read_only { MS_RDONLY } else { 0 })?;
    fs::create_dir(HOST_FILES)?;
    sys::mount("/", HOST_FILES, "", MS_BIND)?;
    for directory in ["/dev", "/proc", "/sys"] {
        let place = format!("{NEW_ROOT}{directory}");
        let action = format!("cannot make {directory} on the root disk; add it to the image");
        fs::create_dir_all(&place).map_err(because(&action))?;
        sys::mount(directory, &place, "", MS_MOVE)?;
    }
    env::set_current_dir(NEW_ROOT)?;
    sys::mount(".", "/", "", MS_MOVE)?;
    chroot(".")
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
        match sys::mount(ROOT_DISK, NEW_ROOT, kind, flags | MS_SILENT) {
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
        _ = sys::mount("", place, "", MS_REMOUNT | MS_RDONLY);
    }
}
