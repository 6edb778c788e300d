//! The guest's memory.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, madvise};
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

use super::layout::{HOLE_END, HOLE_START, PAGE};
use crate::error::{Context, Result};

/// If it tracks dirty pages, each region's bitmap has those that the VMM itself has written.
pub type GuestMemoryMmap = vm_memory::GuestMemoryMmap<Option<AtomicBitmap>>;

/// The start and size of each stretch of a memory of `size` bytes.
pub fn ranges(size: u64) -> impl Iterator<Item = (u64, u64)> {
    let below = size.min(HOLE_START);
    [(0, below), (HOLE_END, size - below)]
        .into_iter()
        .filter(|&(_, size)| size > 0)
}

pub fn allocate(size: u64, tracks_dirty_pages: bool) -> Result<GuestMemoryMmap> {
    let memory = map(size, tracks_dirty_pages, None)?;
    for region in memory.iter() {
        // Most of a boot is page faults. A host without huge pages refuses, and is only slower.
        // SAFETY: the range is a mapping of ours, and this advice leaves its contents alone.
        _ = unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
    }
    Ok(memory)
}

/// A file has the stretches one after the other. It is read on demand, and never written.
pub fn map(
    size: u64,
    tracks_dirty_pages: bool,
    file: Option<&Arc<File>>,
) -> Result<GuestMemoryMmap> {
    let page = NonZero::new(to_usize(PAGE)).filter(|_| tracks_dirty_pages);
    let region = |(start, size): (u64, u64)| {
        let bitmap = page.map(|page| AtomicBitmap::new(to_usize(size), page));
        let builder = MmapRegionBuilder::new_with_bitmap(to_usize(size), bitmap)
            .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
        let builder = match file.cloned() {
            Some(file) => (builder.with_mmap_flags(flags))
                .with_file_offset(FileOffset::from_arc(file, file_offset(start))),
            None => builder.with_mmap_flags(flags | libc::MAP_ANONYMOUS),
        };
        GuestRegionMmap::new(
            builder.build().map_err(io::Error::other)?,
            GuestAddress(start),
        )
        .ok_or(io::ErrorKind::InvalidInput.into())
    };
    (ranges(size).map(region).collect::<io::Result<_>>())
        .and_then(|regions| GuestMemoryMmap::from_regions(regions).map_err(io::Error::other))
        .context("map the guest's memory")
}

/// Where a file of the memory has this address.
pub fn file_offset(address: u64) -> u64 {
    (address.checked_sub(HOLE_END)).map_or(address, |above| HOLE_START + above)
}

/// # Safety
///
/// `memory` must stay mapped for as long as a vCPU of `vm` can run.
pub unsafe fn attach(vm: &VmFd, memory: &GuestMemoryMmap) -> Result<()> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags: (region.get_mmap().bitmap().as_ref()).map_or(0, |_| KVM_MEM_LOG_DIRTY_PAGES),
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, and the caller keeps them mapped.
        unsafe { vm.set_user_memory_region(region) }.context("give the guest its memory")?;
    }
    Ok(())
}

#[expect(clippy::cast_possible_truncation, reason = "the host is x86-64")]
pub fn to_usize(size: u64) -> usize {
    size as usize
}
