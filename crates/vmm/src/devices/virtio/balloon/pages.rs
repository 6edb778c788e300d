//! Gives pages of the guest's back to the host. They read as zeros afterwards.

use rustix::mm::{Advice, madvise};
use vm_memory::bitmap::BitmapSlice;
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::devices::virtio::chain::Span;
use crate::x86::memory::GuestMemoryMmap;

const PAGE: usize = 4096;
/// Linux lists 256 at a time. The rest of a longer list stay with the guest.
const MAX_LISTED: usize = 4096;

/// Releases the pages whose numbers are in `list`, bar those that are not memory.
pub fn release_listed(mut list: Span<'_>, memory: &GuestMemoryMmap) {
    let addresses = std::iter::from_fn(|| {
        let mut number = [0; 4];
        list.read(&mut number).ok()?;
        Some(u64::from(u32::from_le_bytes(number)) * PAGE as u64)
    });
    let mut addresses: Vec<_> = (addresses.take(MAX_LISTED))
        .filter(|&address| memory.address_in_range(GuestAddress(address)))
        .collect();
    addresses.sort_unstable();
    addresses.dedup();
    for run in addresses.chunk_by(|low, high| high - low == PAGE as u64) {
        if let Ok(pages) = memory.get_slice(GuestAddress(run[0]), run.len() * PAGE) {
            release(pages);
        }
    }
}

pub fn release_all(mut span: Span<'_>) {
    while let Ok(pages) = span.take_front(usize::MAX) {
        release(pages);
    }
}

/// Releases the whole pages within `range`. If the host refuses, it only keeps them.
fn release(range: VolatileSlice<'_, impl BitmapSlice>) {
    let start = range.ptr_guard_mut().as_ptr();
    let skipped = start.addr().wrapping_neg() % PAGE;
    let length = range.len().saturating_sub(skipped) / PAGE * PAGE;
    let start = start.wrapping_add(skipped).cast();
    // SAFETY: the pages are the guest's, which it may change at any time, and they stay mapped.
    _ = unsafe { madvise(start, length, Advice::LinuxDontNeed) };
}

/// The host's khugepaged would otherwise fill the holes that single pages leave in huge ones.
pub fn stop_making_huge(memory: &GuestMemoryMmap) {
    for region in memory.iter() {
        let (start, length) = (region.as_ptr().cast(), region.size());
        // SAFETY: the range is a mapping of ours, and this advice leaves its contents alone.
        _ = unsafe { madvise(start, length, Advice::LinuxNoHugepage) };
    }
}
