//! The memory file: the guest's memory as it is, with holes for the pages that are zero or, in a
//! diff, unchanged.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::slice;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::lineage::{self, Lineage, Stamp};
use crate::arch::x86::layout::SNAPSHOT_MARKS;
use crate::memory::{GuestRam, Region};
use crate::sys::{Extents, PAGE, to_usize};

pub const READ: &str = "read the snapshot's memory";
pub const WRITE: &str = "write the snapshot";
/// It holds the guest's secrets.
pub const MODE: u32 = 0o600;

const COPY_BUFFER: usize = 1 << 20;
const KEPT_HOLES: usize = 12;

/// Says why `file` is not the whole memory of the snapshot that has these stamps.
pub fn check(file: &File, size: u64, stamps: [Stamp; 2]) -> Result<Lineage, String> {
    let found = file.metadata().map_err(|error| error.to_string())?.len();
    if found != size {
        return Err(format!(
            "it has {found} bytes, and the guest's memory {size}; it is truncated, or not this \
             snapshot's memory"
        ));
    }
    let Some(lineage) = Lineage::of(file) else {
        return Err(
            "it is not a snapshot's memory, or its writing was interrupted; take a new snapshot"
                .into(),
        );
    };
    let [full, own] = lineage.stamps();
    let problem = if own != stamps[1] && full == stamps[0] {
        "it is from before or after this snapshot; merge the diffs up to this one's, in their order"
    } else if own != stamps[1] {
        "it is another snapshot's memory, or damaged; give this one's"
    } else if full != stamps[0] || !lineage.has_base_in(file) {
        "it is a diff; merge it over the memory that it follows"
    } else if !lineage.has_every_diff_in(file) {
        "one of its diffs was left out, or merged out of turn; merge them all, in their order"
    } else {
        return Ok(lineage);
    };
    Err(problem.into())
}

/// The pages of a guest's memory that go into a file.
pub struct Pages<'a> {
    /// Each run, by its offset in the file.
    runs: Vec<(u64, &'a [u8])>,
    pub file_size: u64,
}

impl<'a> Pages<'a> {
    /// Those that have changed, for a diff, and otherwise those that are not zero.
    ///
    /// # Safety
    ///
    /// Nothing may write to `memory` for as long as the result lives.
    pub unsafe fn of(memory: &'a GuestRam, is_diff: bool) -> Self {
        let mut pages = Self {
            runs: Vec::new(),
            file_size: memory.iter().map(Region::len).sum(),
        };
        for region in memory.iter() {
            let start = region.file_offset;
            // SAFETY: it is the whole mapping, which the caller keeps still.
            let bytes = unsafe { slice::from_raw_parts(region.as_ptr(), region.size()) };
            let all: &[[u8; 4096]] = bytes.as_chunks().0;
            let offset = |index: usize| start + index as u64 * PAGE;
            let is_wanted = |index| match region.dirty_pages() {
                _ if SNAPSHOT_MARKS.contains(&offset(index)) => false,
                Some(dirty) if is_diff => dirty.is_bit_set(index),
                _ => all[index] != [0; _],
            };
            for run in runs(all.len(), is_wanted) {
                pages
                    .runs
                    .push((offset(run.start), all[run].as_flattened()));
            }
        }
        pages
    }

    pub fn size(&self) -> u64 {
        self.runs.iter().map(|(_, run)| run.len() as u64).sum()
    }

    pub fn write(&self, file: &File) -> io::Result<()> {
        for (offset, run) in &self.runs {
            file.write_all_at(run, *offset)?;
        }
        Ok(())
    }

    /// A few ranges that hold all the pages and the marks, so that a clone on a tmpfs needs few
    /// mappings. There are none if they would take much more room than the pages.
    pub fn few_extents(&self) -> Extents {
        let data = Extents::from_iter(self.ranges().chain([SNAPSHOT_MARKS]));
        let mut holes = data.gaps(0..self.file_size);
        holes.sort_by_key(|hole| Reverse(hole.end - hole.start));
        holes.truncate(KEPT_HOLES);
        let joined = Extents::from(0..self.file_size).without(&Extents::from_iter(holes));
        if joined.size() > data.size() + data.size() / 2 {
            return Extents::default();
        }
        joined
    }

    /// Writes zeros wherever `extents` has none of the pages.
    pub fn fill_holes(&self, extents: &Extents, file: &File) -> io::Result<()> {
        let holes = extents.without(&self.ranges().collect());
        for hole in holes.iter() {
            for offset in hole.step_by(to_usize(PAGE)) {
                file.write_all_at(&[0; 4096], offset)?;
            }
        }
        Ok(())
    }

    fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let runs = self.runs.iter();
        runs.map(|(offset, run)| *offset..offset + run.len() as u64)
    }

    /// Has a full disk show before `file` is changed, where its file system can tell.
    pub fn reserve(&self, file: &File) -> io::Result<()> {
        for (offset, run) in &self.runs {
            let size = run.len() as u64;
            match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, *offset, size) {
                Err(Errno::OPNOTSUPP) => break,
                reserved => reserved?,
            }
        }
        Ok(())
    }
}

fn runs(count: usize, is_wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Range<usize>> {
    let mut rest = 0..count;
    std::iter::from_fn(move || {
        let start = rest.find(|&index| is_wanted(index))?;
        Some(start..rest.find(|&index| !is_wanted(index)).unwrap_or(count))
    })
}

/// All of a memory file but its holes and its seal.
pub fn contents(file: &File) -> io::Result<Extents> {
    let mut extents = Extents::of_data(file)?;
    extents.remove(lineage::SEAL_PAGE..lineage::SEAL_PAGE + PAGE);
    Ok(extents)
}

pub fn copy(extents: &Extents, from: &File, to: &File) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BUFFER];
    for extent in extents.iter() {
        for offset in extent.clone().step_by(COPY_BUFFER) {
            let chunk = &mut buffer[..to_usize(extent.end - offset).min(COPY_BUFFER)];
            from.read_exact_at(chunk, offset)?;
            to.write_all_at(chunk, offset)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_just_the_wanted_pages() {
        let of =
            |pattern: &[u8]| Vec::from_iter(runs(pattern.len(), |index| pattern[index] == b'x'));
        assert_eq!(of(b"x.xx..x"), [0..1, 2..4, 6..7]);
        assert_eq!(of(b".."), []);
    }
}
