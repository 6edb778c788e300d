//! A disk's settings.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::RateLimit;
use crate::error::{Result, invalid};

/// A file or a block device of the host's, which the guest sees as a virtio disk.
///
/// ```no_run
/// # use tallyvm::{Config, Drive};
/// let mut drive = Drive::new("rootfs", "root.ext4");
/// drive.root = true;
/// let config = Config::builder("vmlinux").drive(drive).build()?;
/// # Ok::<(), tallyvm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Drive {
    /// Its name in calls to the [`Vm`](crate::Vm). The first 20 bytes are its serial number.
    pub id: String,
    /// The raw image. The guest sees its whole sectors of 512 bytes.
    pub path: PathBuf,
    /// Whether the file is opened only for reading, and the guest's writes fail.
    pub read_only: bool,
    /// Whether it holds the guest's root file system. It is then `/dev/vda`.
    pub root: bool,
    /// On the root drive, the partition that holds that file system.
    pub partuuid: Option<String>,
    /// Whether the guest can flush its writes to the host's disk.
    pub cache: Cache,
    /// Covers reads and writes together.
    pub limit: RateLimit,
}

/// Whether the guest can flush a drive. Its writes go to the host's page cache either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub enum Cache {
    /// The guest can flush, which calls `fdatasync` on the host. What the
    /// guest leaves unflushed is synced when the machine ends.
    #[default]
    Writeback,
    /// The guest cannot flush, so a crash of the host can lose any write.
    Unsafe,
}

impl Drive {
    /// A writable disk that is not the root, with no limit.
    pub fn new(id: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self {
            id: id.into(),
            path: path.into(),
            read_only: false,
            root: false,
            partuuid: None,
            cache: Cache::default(),
            limit: RateLimit::default(),
        }
    }

    pub(crate) fn check_values(&self) -> Result<()> {
        // It becomes one word of the kernel's command line.
        let is_word =
            |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != '"');
        if let Some(uuid) = self
            .partuuid
            .as_ref()
            .filter(|uuid| self.root && !is_word(uuid))
        {
            return invalid(format!(
                "{uuid:?} is not a partition's UUID; give one as blkid shows it, such as 0eaa91a0-01"
            ));
        }
        Ok(())
    }

    /// What tells Linux to mount it as the root.
    pub(crate) fn root_arguments(&self) -> String {
        let mode = if self.read_only { "ro" } else { "rw" };
        match &self.partuuid {
            Some(uuid) => format!("root=PARTUUID={uuid} {mode}"),
            None => format!("root=/dev/vda {mode}"),
        }
    }
}
