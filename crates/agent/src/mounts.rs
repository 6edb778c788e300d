//! The file systems that programs expect, as a container's runtime gives them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use crate::memory;
use crate::sys::{self, MS_BIND, MS_MOVE, MS_RDONLY, MS_REC, MS_REMOUNT, because};

/// Each kind, its place, and the kernel's option for it.
const REQUIRED: [(&str, &str, &str); 3] = [
    ("proc", "/proc", "CONFIG_PROC_FS"),
    ("sysfs", "/sys", "CONFIG_SYSFS"),
    ("devtmpfs", "/dev", "CONFIG_DEVTMPFS"),
];
/// Where a mount or a file is put together. `/dev` is writable whatever the root is.
const STAGE: &str = "/dev/.tallyvm-stage";

pub fn mount_standard() -> io::Result<()> {
    for (kind, place, option) in REQUIRED {
        let action = format!("cannot mount {place}, for which the kernel needs {option}");
        sys::mount(kind, place, kind, 0, "").map_err(because(&action))?;
    }
    // Files then end in ENOSPC, and not in a panic. On a ramfs this does nothing.
    let limits = memory::tmpfs_limits("/");
    _ = sys::mount("", "/", "", MS_REMOUNT, &limits);

    // A kernel may lack any of these, and few programs need them.
    for (kind, place, options) in [
        ("devpts", "/dev/pts", "ptmxmode=0666,mode=0620,gid=5"),
        ("tmpfs", "/dev/shm", &limits),
        ("mqueue", "/dev/mqueue", ""),
        ("cgroup2", "/sys/fs/cgroup", ""),
    ] {
        _ = fs::create_dir(place);
        _ = sys::mount(kind, place, kind, 0, options);
    }
    Ok(())
}

/// For a read-only root. Those that it lacks stay absent.
pub fn make_scratch_directories_writable() {
    for directory in ["/tmp", "/var/tmp", "/run"] {
        _ = cover(Path::new(directory));
    }
}

/// Lets `add` make entries in `directory`, which live in memory.
pub fn add_to_read_only_directory(
    directory: &Path,
    add: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    cover(directory)?;
    add()?;
    sys::mount("", directory, "", MS_REMOUNT | MS_RDONLY, "")
}

/// Hides the file at `path` under one in memory.
pub fn cover_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::write(STAGE, contents)?;
    let covered = sys::mount(STAGE, path, "", MS_BIND, "");
    fs::remove_file(STAGE).and(covered)
}

/// Puts a tmpfs with the same entries over `directory`. Unlike an overlay, this needs no driver.
fn cover(directory: &Path) -> io::Result<()> {
    let mode = fs::metadata(directory)?.mode() & 0o7777;
    let options = format!("mode={mode:o},{}", memory::tmpfs_limits(directory));
    fs::create_dir_all(STAGE)?;
    sys::mount("tmpfs", STAGE, "tmpfs", 0, &options)?;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let place = Path::new(STAGE).join(entry.file_name());
        let kind = entry.file_type()?;
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, place)?;
            continue;
        }
        if kind.is_dir() {
            fs::create_dir(&place)?;
        } else {
            File::create(&place)?;
        }
        sys::mount(entry.path(), place, "", MS_BIND | MS_REC, "")?;
    }
    sys::mount(STAGE, directory, "", MS_MOVE, "")?;
    fs::remove_dir(STAGE)
}
