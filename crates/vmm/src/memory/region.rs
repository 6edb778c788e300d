//! One stretch of the guest's memory.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::slice;
use std::sync::Mutex;

use vm_memory::bitmap::{AtomicBitmap, BS, Bitmap};
use vm_memory::{
    GuestAddress, GuestMemoryError, GuestMemoryRegion, GuestMemoryRegionBytes, MemoryRegionAddress,
    VolatileSlice,
};

use super::mapping::Mapping;
use crate::sys::Extents;
use crate::sys::PAGE;
use crate::sys::lock;
use crate::sys::to_usize;

/// How often a guest may split a mapping of its image in two, which takes two more mappings.
const MAX_SPLITS: usize = 2048;
/// A balloon takes scattered pages first. They leave half of the splits to the runs that follow.
const SHORT_RUN: u64 = 16 * PAGE;

#[derive(Debug)]
pub struct Region {
    start: GuestAddress,
    /// Where a file of the memory has it. Such a file has the regions one after the other.
    pub file_offset: u64,
    mapping: Mapping,
    /// If it tracks them, the pages that the VMM itself has changed.
    dirty: Option<AtomicBitmap>,
    file_backed: Mutex<FileBacked>,
    /// The file that is all of it, if other processes may map it.
    shared: Option<File>,
}

/// The offsets at which a clone's region maps its image.
#[derive(Debug, Default)]
struct FileBacked {
    extents: Extents,
    splits: usize,
}

impl Region {
    pub(super) fn new(
        addresses: &Range<u64>,
        file_offset: u64,
        tracks_dirty_pages: bool,
    ) -> io::Result<Self> {
        let size = addresses.end - addresses.start;
        let page = NonZero::new(to_usize(PAGE)).filter(|_| tracks_dirty_pages);
        Ok(Self {
            start: GuestAddress(addresses.start),
            file_offset,
            mapping: Mapping::aligned(to_usize(size))?,
            dirty: page.map(|page| AtomicBitmap::new(to_usize(size), page)),
            file_backed: Mutex::default(),
            shared: None,
        })
    }

    /// Gives a new region its part of `file`. The extents are offsets in the file.
    pub(super) fn load(
        &mut self,
        file: &File,
        mapped: &Extents,
        copied: &Extents,
    ) -> io::Result<()> {
        let base = self.file_offset;
        let part = base..base + self.len();
        let own = |range: Range<u64>| range.start - base..range.end - base;

        let extents = Extents::from_iter(mapped.within(part.clone()).map(own));
        for range in extents.iter() {
            let offset = base + range.start;
            self.mapping.map_file(range, file, offset)?;
        }
        lock(&self.file_backed).extents = extents;

        // SAFETY: it is the whole mapping, which nobody else has yet.
        let bytes = unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.size()) };
        for range in copied.within(part).map(own) {
            let pages = &mut bytes[to_usize(range.start)..to_usize(range.end)];
            file.read_exact_at(pages, base + range.start)?;
        }
        Ok(())
    }

    /// Makes a new region the whole of `file`, writes included.
    pub(super) fn share(&mut self, file: File) -> io::Result<()> {
        self.mapping.share_file(&file)?;
        self.shared = Some(file);
        Ok(())
    }

    pub fn shared_file(&self) -> Option<&File> {
        self.shared.as_ref()
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    pub fn dirty_pages(&self) -> Option<&AtomicBitmap> {
        self.dirty.as_ref()
    }

    pub fn use_huge_pages(&self, is_on: bool) {
        self.mapping.use_huge_pages(is_on);
    }

    /// Gives the whole pages among these offsets back to the host. They read as zeros afterwards.
    pub fn discard(&self, offsets: Range<u64>) {
        let pages = offsets.start.next_multiple_of(PAGE)..offsets.end.min(self.len()) / PAGE * PAGE;
        if pages.is_empty() {
            return;
        }
        let size = to_usize(pages.end - pages.start);
        self.dirty.mark_dirty(to_usize(pages.start), size);

        if self.shared.is_some() {
            return self.mapping.free_shared(pages);
        }
        let mut file_backed = lock(&self.file_backed);
        for anonymous in file_backed.extents.gaps(pages.clone()) {
            self.mapping.free(anonymous);
        }
        // Freeing these would bring back what the image has there.
        for range in Vec::from_iter(file_backed.extents.within(pages)) {
            if file_backed.may_unmap(&range) && self.mapping.unmap_file(range.clone()).is_ok() {
                file_backed.remove(range);
            } else {
                self.mapping.write_zeros(range);
            }
        }
    }
}

impl FileBacked {
    fn may_unmap(&self, range: &Range<u64>) -> bool {
        let is_inside = range.start > 0
            && self.extents.contains(range.start - 1)
            && self.extents.contains(range.end);
        let allowed = if range.end - range.start < SHORT_RUN {
            MAX_SPLITS / 2
        } else {
            MAX_SPLITS
        };
        !is_inside || self.splits < allowed
    }

    /// The splits never go down, because Linux does not join mappings that have both been used.
    fn remove(&mut self, range: Range<u64>) {
        let before = self.extents.count();
        self.extents.remove(range);
        self.splits += self.extents.count().saturating_sub(before);
    }
}

impl GuestMemoryRegion for Region {
    type B = Option<AtomicBitmap>;

    fn len(&self) -> u64 {
        self.size() as u64
    }

    fn start_addr(&self) -> GuestAddress {
        self.start
    }

    fn bitmap(&self) -> BS<'_, Self::B> {
        self.dirty.slice_at(0)
    }

    fn get_host_address(&self, offset: MemoryRegionAddress) -> Result<*mut u8, GuestMemoryError> {
        match self.check_address(offset) {
            Some(offset) => Ok(self.as_ptr().wrapping_add(to_usize(offset.0))),
            None => Err(GuestMemoryError::InvalidBackendAddress),
        }
    }

    fn get_slice(
        &self,
        offset: MemoryRegionAddress,
        count: usize,
    ) -> Result<VolatileSlice<'_, BS<'_, Self::B>>, GuestMemoryError> {
        // SAFETY: it is the whole mapping, which lives as long as `self`, and no reference to which
        // exists while the guest or a device can run.
        let whole =
            unsafe { VolatileSlice::with_bitmap(self.as_ptr(), self.size(), self.bitmap(), None) };
        Ok(whole.subslice(to_usize(offset.0), count)?)
    }
}

impl GuestMemoryRegionBytes for Region {}
