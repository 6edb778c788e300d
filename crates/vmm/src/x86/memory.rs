//! The guest's memory.

use std::io;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::layout::{HOLE_END, HOLE_START};
use crate::error::{Context, Result};

/// The start and size of each stretch of a memory of `size` bytes.
pub fn ranges(size: u64) -> impl Iterator<Item = (u64, u64)> {
    let below = size.min(HOLE_START);
    [(0, below), (HOLE_END, size - below)]
        .into_iter()
        .filter(|&(_, size)| size > 0)
}

pub fn allocate(size: u64) -> Result<GuestMemoryMmap> {
    let ranges: Vec<_> = ranges(size)
        .map(|(start, size)| (GuestAddress(start), to_usize(size)))
        .collect();
    let memory = GuestMemoryMmap::from_ranges(&ranges)
        .map_err(io::Error::other)
        .context("map the guest's memory")?;
    for region in memory.iter() {
        // Most of a boot is page faults. A host without huge pages refuses, and is only slower.
        // SAFETY: the range is a mapping of ours, and this advice leaves its contents alone.
        _ = unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
    }
    Ok(memory)
}

/// # Safety
///
/// `memory` must stay mapped for as long as a vCPU of `vm` can run.
pub unsafe fn attach(vm: &VmFd, memory: &GuestMemoryMmap) -> Result<()> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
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
