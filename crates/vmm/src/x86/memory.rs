//! The guest's memory.

mod image;
mod mapping;
mod region;

use std::io;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionCollection};

pub use image::Image;
pub use region::Region;

use super::layout::{HOLE_END, HOLE_START};
use crate::error::{Context, Result};

pub type GuestMemoryMmap = GuestRegionCollection<Region>;

/// The start and size of each stretch of a memory of `size` bytes.
pub fn ranges(size: u64) -> impl Iterator<Item = (u64, u64)> {
    let below = size.min(HOLE_START);
    [(0, below), (HOLE_END, size - below)]
        .into_iter()
        .filter(|&(_, size)| size > 0)
}

pub fn allocate(size: u64, tracks_dirty_pages: bool) -> Result<GuestMemoryMmap> {
    build(size, tracks_dirty_pages, |region| {
        // Most of a boot is page faults.
        region.use_huge_pages(true);
        Ok(())
    })
}

/// A memory that starts as `image`, and never writes to it.
pub fn clone_of(image: &Image, size: u64, tracks_dirty_pages: bool) -> Result<GuestMemoryMmap> {
    build(size, tracks_dirty_pages, |region| region.load(image))
}

fn build(
    size: u64,
    tracks_dirty_pages: bool,
    prepare: impl Fn(&mut Region) -> io::Result<()>,
) -> Result<GuestMemoryMmap> {
    const MAP: &str = "map the guest's memory";
    let mut regions = Vec::new();
    for (start, size) in ranges(size) {
        let mut region = Region::new(start, size, tracks_dirty_pages).context(MAP)?;
        prepare(&mut region).context(MAP)?;
        regions.push(region);
    }
    GuestMemoryMmap::from_regions(regions)
        .map_err(io::Error::other)
        .context(MAP)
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
            flags: region.dirty_pages().map_or(0, |_| KVM_MEM_LOG_DIRTY_PAGES),
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, and the caller keeps them mapped.
        unsafe { vm.set_user_memory_region(region) }.context("give the guest its memory")?;
    }
    Ok(())
}

/// Adds the pages that the guest has written to those in the memory's own bitmaps.
pub fn gather_dirty_pages(vm: &VmFd, memory: &GuestMemoryMmap) -> Result<()> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let Some(bitmap) = region.dirty_pages() else {
            continue;
        };
        let log = vm.get_dirty_log(slot, region.size());
        for (index, word) in log.context("find the dirty pages")?.into_iter().enumerate() {
            for bit in (0..64).filter(|bit| word >> bit & 1 == 1) {
                bitmap.set_bit(64 * index + bit);
            }
        }
    }
    Ok(())
}

pub fn forget_dirty_pages(memory: &GuestMemoryMmap) {
    for bitmap in memory.iter().filter_map(Region::dirty_pages) {
        bitmap.reset();
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the host is x86-64")]
pub fn to_usize(size: u64) -> usize {
    size as usize
}

#[cfg(test)]
mod tests;
