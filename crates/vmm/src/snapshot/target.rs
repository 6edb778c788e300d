//! One of a snapshot's two files, while it is written.
//!
//! A new file takes the path's place once it is whole. But a file that was made beforehand, as a
//! hard link or a bind mount, is how a jailed VMM hands its snapshot out. That is written in place.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

use super::lineage::Lineage;
use super::memory_file::{MODE, WRITE};
use crate::error::{Context, Error, Result};
use crate::output::{FileId, Published, Target, Writer};

pub struct SnapshotFile<'a> {
    pub path: &'a Path,
    target: Target,
    pub writer: Writer,
}

impl<'a> SnapshotFile<'a> {
    /// Nothing at the path changes yet. With `keeps_links` off, a hard link is replaced.
    pub fn open(path: &'a Path, keeps_links: bool) -> Result<Self> {
        let open = || {
            let target = Target::find(path)?;
            let writer = if keeps_links && target.has_other_links() {
                Writer::in_place(&target)?
            } else {
                Writer::open(&target, MODE)?
            };
            io::Result::Ok(Self {
                path,
                target,
                writer,
            })
        };
        open().file_context(WRITE, path)
    }

    /// As `open`, for a memory file, which must not change under a clone. Also returns whether it
    /// has kept the file's links.
    pub fn open_memory(path: &'a Path) -> Result<(Self, bool)> {
        let linked = Self::open(path, true)?;
        if !linked.is_in_use() {
            return Ok((linked, true));
        }
        let unlinked = Self::open(path, false)?;
        if unlinked.is_in_use() {
            return Err(Error::Config(format!(
                "{} can only be written in place, and a clone is using it; choose another path",
                path.display()
            )));
        }
        Ok((unlinked, false))
    }

    /// Each [`Snapshot`](super::Snapshot) and clone holds a shared lock on its memory file.
    fn is_in_use(&self) -> bool {
        match &self.writer {
            Writer::InPlace(file) => matches!(file.try_lock(), Err(TryLockError::WouldBlock)),
            Writer::Replacement(_) => false,
        }
    }

    pub fn id(&self) -> Result<FileId> {
        self.explain(self.target.id())
    }

    pub fn is_in_place(&self) -> bool {
        matches!(self.writer, Writer::InPlace(_))
    }

    /// The memory file that is at the path now, if that is what it is.
    pub fn earlier_memory(&self) -> Option<(File, Lineage)> {
        self.target.existing.as_ref()?;
        let file = File::open(&self.target.entry).ok()?;
        let lineage = Lineage::of(&file)?;
        Some((file, lineage))
    }

    /// Has `fill` write a memory of `size` bytes, and seals it. If it is written in place and
    /// `keeps_contents` is on, `fill` finds what was there. Otherwise it finds only holes.
    pub fn write_memory(
        &self,
        size: u64,
        keeps_contents: bool,
        lineage: Option<&Lineage>,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<()> {
        let file = self.writer.file();
        let write = || {
            if self.is_in_place() {
                Lineage::unseal(file)?;
                if !keeps_contents {
                    file.set_len(0)?;
                }
            }
            file.set_len(size)?;
            fill(file)?;
            if self.is_in_place() {
                file.sync_data()?;
            }
            if let Some(lineage) = lineage {
                lineage.seal(file)?;
            }
            file.sync_data()
        };
        self.explain(write())
    }

    /// Puts a new file in its place. It must be whole, and synced.
    pub fn publish(self) -> Result<Option<Published>> {
        match self.writer {
            Writer::Replacement(replacement) => {
                let published = replacement.publish();
                published.map(Some).file_context(WRITE, self.path)
            }
            Writer::InPlace(_) => Ok(None),
        }
    }

    pub fn explain<T>(&self, result: io::Result<T>) -> Result<T> {
        result.file_context(WRITE, self.path)
    }
}
