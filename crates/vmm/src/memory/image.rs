//! A file of a guest's memory, from which clones start.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use super::backend::Backend;
use super::region::Region;
use crate::sys::Extents;

/// Each extent that is mapped takes two of a process's 65,530 mappings. So many are mapped whatever
/// their size.
const FEW_EXTENTS: usize = 128;
/// Further ones must be too large to copy.
const LARGE_EXTENT: u64 = 64 << 10;
const MAX_EXTENTS: usize = 2048;

/// It has the memory's regions one after the other. What is neither mapped nor copied is zeros.
pub struct Image {
    pub file: File,
    /// Read on demand, and shared among clones.
    mapped: Extents,
    copied: Extents,
}

impl Image {
    /// A tmpfs fills a hole as soon as it is touched through a mapping, or sends `SIGBUS` if it has
    /// no room. So there the holes are left out. `written` has the file's data, if that is known.
    pub fn new(file: File, written: &[Range<u64>]) -> io::Result<Self> {
        if !Self::is_on_tmpfs(&file)? {
            return Ok(Self {
                mapped: (0..file.metadata()?.len()).into(),
                copied: Extents::default(),
                file,
            });
        }
        let mut data = Extents::from_iter(written.iter().cloned());
        // A copy of the file may have other holes.
        if data.size() != file.metadata()?.blocks() * 512 {
            data = Extents::of_data(&file)?;
        }
        let mut extents = Vec::from_iter(data.iter());
        extents.sort_by_key(|range| Reverse(range.end - range.start));
        let large = extents.partition_point(|range| range.end - range.start >= LARGE_EXTENT);
        let count = large.clamp(FEW_EXTENTS, MAX_EXTENTS).min(extents.len());
        let copied = extents.split_off(count);
        Ok(Self {
            file,
            mapped: extents.into_iter().collect(),
            copied: copied.into_iter().collect(),
        })
    }

    pub fn is_on_tmpfs(file: &File) -> io::Result<bool> {
        Ok(rustix::fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC)
    }
}

/// The memory starts as the file, and never writes to it.
impl Backend for Image {
    fn back(&self, region: &mut Region) -> io::Result<()> {
        // A clone touches few pages, and far apart.
        region.use_huge_pages(false);
        region.load(&self.file, &self.mapped, &self.copied)
    }
}
