//! A stretch of the VMM's address space.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::mem;
use std::ops::Range;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::sys::to_usize;

const HUGE_PAGE: usize = 2 << 20;
const PROTECTION: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const FLAGS: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Memory to which no reference is kept. Its methods take offsets of whole pages.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    size: usize,
}

// SAFETY: it is an address and a size, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// KVM gives a guest a huge page only where its address and the host's are aligned alike.
    pub fn aligned(size: usize) -> io::Result<Self> {
        let spacious = mem::ManuallyDrop::new(Self::new(size + HUGE_PAGE)?);
        let before = spacious.start.align_offset(HUGE_PAGE);
        let part = |offset, size| Self {
            start: spacious.start.wrapping_add(offset),
            size,
        };
        drop(part(0, before));
        drop(part(before + size, HUGE_PAGE - before));
        Ok(part(before, size))
    }

    fn new(size: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, PROTECTION, FLAGS)? };
        Ok(Self {
            start: start.cast(),
            size,
        })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// A host without huge pages refuses, and is only slower.
    pub fn use_huge_pages(&self, is_on: bool) {
        let advice = if is_on {
            Advice::LinuxHugepage
        } else {
            Advice::LinuxNoHugepage
        };
        // SAFETY: the range is a mapping of ours, and this advice leaves its contents alone.
        _ = unsafe { mm::madvise(self.start.cast(), self.size, advice) };
    }

    /// Has `range` show the file from `offset` on, until it is written to.
    pub fn map_file(&self, range: Range<u64>, file: &File, offset: u64) -> io::Result<()> {
        let (start, size) = self.locate(range);
        let flags = FLAGS | MapFlags::FIXED;
        // SAFETY: only pages of ours are replaced, and nothing refers into them.
        unsafe { mm::mmap(start, size, PROTECTION, flags, file, offset)? };
        Ok(())
    }

    /// Has the whole mapping be the file, so that writes reach it.
    pub fn share_file(&self, file: &File) -> io::Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: only pages of ours are replaced, and nothing refers into them.
        unsafe { mm::mmap(self.start.cast(), self.size, PROTECTION, flags, file, 0)? };
        Ok(())
    }

    /// Frees pages of a shared file. They are zeros afterwards.
    pub fn free_shared(&self, range: Range<u64>) {
        let (start, size) = self.locate(range);
        // SAFETY: the pages are ours, nothing refers into them, and they stay mapped.
        _ = unsafe { mm::madvise(start, size, Advice::LinuxRemove) };
    }

    /// Puts fresh pages of zeros in the place of a file's.
    pub fn unmap_file(&self, range: Range<u64>) -> io::Result<()> {
        let (start, size) = self.locate(range);
        // It is made elsewhere, so that it arrives just like its neighbours and merges with them.
        let fresh = Self::new(size)?;
        fresh.use_huge_pages(false);
        // SAFETY: only pages of ours are moved and replaced, and nothing refers into them.
        unsafe { mm::mremap_fixed(fresh.start.cast(), size, size, MremapFlags::MAYMOVE, start)? };
        mem::forget(fresh);
        Ok(())
    }

    /// Frees the pages. Those of a file then show it again, and the others are zeros.
    pub fn free(&self, range: Range<u64>) {
        let (start, size) = self.locate(range);
        // SAFETY: the pages are ours, nothing refers into them, and they stay mapped.
        _ = unsafe { mm::madvise(start, size, Advice::LinuxDontNeed) };
    }

    pub fn write_zeros(&self, range: Range<u64>) {
        let (start, size) = self.locate(range);
        // SAFETY: the pages are ours and writable, and nothing refers into them.
        unsafe { start.cast::<u8>().write_bytes(0, size) };
    }

    /// The address and size of as much of `range` as is in the mapping.
    fn locate(&self, range: Range<u64>) -> (*mut c_void, usize) {
        let end = to_usize(range.end).min(self.size);
        let start = to_usize(range.start).min(end);
        (self.start.wrapping_add(start).cast(), end - start)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.size > 0 {
            // SAFETY: the range is ours, and whoever had a pointer into it has kept us alive.
            _ = unsafe { mm::munmap(self.start.cast(), self.size) };
        }
    }
}
