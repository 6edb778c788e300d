//! Mounts the file systems that programs expect, as a container runtime does.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use crate::ffi::{MS_BIND, MS_MOVE, MS_RDONLY, MS_REC, MS_REMOUNT};
use crate::memory;
use crate::sys::{self, context};

/// Each file system's type, its mount point, and the kernel option that provides it.
const REQUIRED: [(&str, &str, &str); 3] = [
    ("proc", "/proc", "CONFIG_PROC_FS"),
    ("sysfs", "/sys", "CONFIG_SYSFS"),
    ("devtmpfs", "/dev", "CONFIG_DEVTMPFS"),
];
/// Where a mount or a file is prepared. It is in `/dev`, which is writable even if the root is not.
const STAGING_PATH: &str = "/dev/.tallyvm-stage";

pub fn mount_standard() -> io::Result<()> {
    for (kind, target, option) in REQUIRED {
        let action = format!("cannot mount {target}, for which the kernel needs {option}");
        sys::mount(kind, target, kind, 0, "").map_err(context(&action))?;
    }
    // With a limit, too many files cause ENOSPC and not a kernel panic. A ramfs ignores the limit.
    let limits = memory::tmpfs_limits("/");
    _ = sys::mount("", "/", "", MS_REMOUNT, &limits);

    // A kernel may lack any of these, and few programs need them.
    for (kind, target, options) in [
        ("devpts", "/dev/pts", "ptmxmode=0666,mode=0620,gid=5"),
        ("tmpfs", "/dev/shm", &limits),
        ("mqueue", "/dev/mqueue", ""),
        ("cgroup2", "/sys/fs/cgroup", ""),
    ] {
        _ = fs::create_dir(target);
        _ = sys::mount(kind, target, kind, 0, options);
    }
    Ok(())
}

/// Makes the temporary directories of a read-only root writable. Missing ones are not created.
pub fn make_scratch_directories_writable() {
    for directory in ["/tmp", "/var/tmp", "/run"] {
        _ = shadow_directory(Path::new(directory));
    }
}

/// Makes `directory` writable while `add` runs. The new entries are kept in memory.
pub fn add_to_read_only_directory(
    directory: &Path,
    add: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    shadow_directory(directory)?;
    add()?;
    sys::mount("", directory, "", MS_REMOUNT | MS_RDONLY, "")
}

/// Mounts an in-memory file with these contents over the file at `path`.
pub fn shadow_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::write(STAGING_PATH, contents)?;
    let covered = sys::mount(STAGING_PATH, path, "", MS_BIND, "");
    fs::remove_file(STAGING_PATH).and(covered)
}

/// Mounts a tmpfs over `directory`, and bind-mounts the old entries into it. Unlike overlayfs, this
/// needs no further driver in the kernel.
fn shadow_directory(directory: &Path) -> io::Result<()> {
    let mode = fs::metadata(directory)?.mode() & 0o7777;
    let options = format!("mode={mode:o},{}", memory::tmpfs_limits(directory));
    fs::create_dir_all(STAGING_PATH)?;
    sys::mount("tmpfs", STAGING_PATH, "tmpfs", 0, &options)?;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let target = Path::new(STAGING_PATH).join(entry.file_name());
        let kind = entry.file_type()?;
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, target)?;
            continue;
        }
        if kind.is_dir() {
            fs::create_dir(&target)?;
        } else {
            File::create(&target)?;
        }
        sys::mount(entry.path(), target, "", MS_BIND | MS_REC, "")?;
    }
    sys::mount(STAGING_PATH, directory, "", MS_MOVE, "")?;
    fs::remove_dir(STAGING_PATH)
}
