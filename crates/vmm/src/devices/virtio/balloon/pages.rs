//! Gives pages of the guest's back to the host. They read as zeros afterwards.

use vm_memory::bitmap::BitmapSlice;
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::devices::virtio::chain::Span;
use crate::memory::GuestRam;

const PAGE: usize = 4096;
/// Linux lists 256 at a time. The rest of a longer list stay with the guest.
const MAX_LISTED: usize = 4096;

/// Releases the pages whose numbers are in `list`, bar those that are not memory.
pub fn release_listed(mut list: Span<'_>, memory: &GuestRam) {
    let addresses = std::iter::from_fn(|| {
        let mut number = [0; 4];
        list.read(&mut number).ok()?;
        Some(u64::from(u32::from_le_bytes(number)) * PAGE as u64)
    });
    let mut addresses: Vec<_> = addresses
        .take(MAX_LISTED)
        .filter(|&address| memory.address_in_range(GuestAddress(address)))
        .collect();
    addresses.sort_unstable();
    addresses.dedup();
    for run in addresses.chunk_by(|low, high| high - low == PAGE as u64) {
        if let Ok(pages) = memory.get_slice(GuestAddress(run[0]), run.len() * PAGE) {
            release(pages, memory);
        }
    }
}

pub fn release_all(mut span: Span<'_>, memory: &GuestRam) {
    while let Ok(pages) = span.take_front(usize::MAX) {
        release(pages, memory);
    }
}

/// Releases the whole pages within `range`.
fn release(range: VolatileSlice<'_, impl BitmapSlice>, memory: &GuestRam) {
    let start = range.ptr_guard().as_ptr().addr();
    for region in memory.iter() {
        let offset = start.wrapping_sub(region.as_ptr().addr());
        if offset < region.size() {
            region.discard(offset as u64..(offset + range.len()) as u64);
        }
    }
}

/// The host's khugepaged would otherwise fill the holes that single pages leave in huge ones.
pub fn stop_making_huge(memory: &GuestRam) {
    for region in memory.iter() {
        region.use_huge_pages(false);
    }
}
