//! Gives KVM the memory, and asks it which pages the guest has written.

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::backend::GuestRam;
use super::region::Region;
use crate::error::{Context, Result};

/// # Safety
///
/// `memory` must stay mapped for as long as a vCPU of `vm` can run.
pub unsafe fn attach(vm: &VmFd, memory: &GuestRam) -> Result<()> {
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
pub fn gather_dirty_pages(vm: &VmFd, memory: &GuestRam) -> Result<()> {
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

pub fn forget_dirty_pages(memory: &GuestRam) {
    for bitmap in memory.iter().filter_map(Region::dirty_pages) {
        bitmap.reset();
    }
}
