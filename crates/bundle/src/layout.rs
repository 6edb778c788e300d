//! Where things are in the guest's file system.

use std::path::{Path, PathBuf};

pub const AGENT_PATH: &str = "/.tallyvm-agent";
pub const MODULE_DIRECTORY: &str = "/.tallyvm-modules";
/// The agent mounts file systems on these, which hides whatever the archive has put there.
pub const MOUNT_POINTS: [&str; 3] = ["/dev", "/proc", "/sys"];
/// Every loader searches one of these last, so a library that is put there hides no other.
pub const LAST_LIBRARY_DIRECTORIES: [&str; 2] = ["/usr/lib", "/usr/lib64"];

/// Returns the kernel arguments that a guest needs to boot from an [`Archive`](crate::Archive).
///
/// The root is a tmpfs if the files fit in one, and otherwise a ramfs. A ramfs can use more of the
/// guest's memory, but the guest panics when it is full.
pub fn kernel_arguments(files_fit_in_tmpfs: bool) -> String {
    let root = if files_fit_in_tmpfs { "tmpfs" } else { "ramfs" };
    format!("rdinit={AGENT_PATH} rootfstype={root}")
}

/// Returns the guest's path for a canonical path of the host's.
///
/// The two are the same, unless a mount in the guest would hide the file.
pub fn guest_path(host_path: &Path) -> PathBuf {
    match host_path.strip_prefix("/") {
        Ok(rest) if is_under_mount_point(host_path) => Path::new("/host").join(rest),
        _ => host_path.into(),
    }
}

pub fn is_under_mount_point(path: &Path) -> bool {
    MOUNT_POINTS.iter().any(|mount| path.starts_with(mount))
}

/// The paths by which the host and the guest reach the same file or directory.
#[derive(Clone, Debug)]
pub struct PathPair {
    pub host: PathBuf,
    pub guest: PathBuf,
}

impl PathPair {
    pub fn same(path: impl Into<PathBuf>) -> Self {
        let host = path.into();
        Self {
            guest: host.clone(),
            host,
        }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self {
            host: self.host.join(&name),
            guest: self.guest.join(&name),
        }
    }

    /// Returns the directory that holds the file. For an ELF file, this is its `$ORIGIN`.
    pub fn directory(&self) -> Self {
        let parent = |path: &Path| path.parent().unwrap_or(path).into();
        Self {
            host: parent(&self.host),
            guest: parent(&self.guest),
        }
    }
}
