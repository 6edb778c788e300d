//! What the guest says of its memory.

use std::collections::BTreeMap;

use crate::devices::virtio::chain::Span;

/// Firecracker's names, by the specification's and Linux's tags.
const NAMES: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];
/// The rest of a longer list is ignored.
const MAX_ENTRIES: usize = 256;

/// The state of the balloon. The guest reports all but the target itself, and can lie.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BalloonStatistics {
    /// How many pages of 4 KiB the guest is asked to give up.
    pub target_pages: u32,
    /// How many it has given up.
    pub actual_pages: u32,
    /// The target, in MiB.
    pub target_mib: u32,
    /// What it has given up, in whole MiB.
    pub actual_mib: u32,
    /// The latest of each figure that the guest has sent, under Firecracker's name for it, such as
    /// `free_memory`, `available_memory` or `major_faults`. Amounts of memory are in bytes.
    pub guest: BTreeMap<&'static str, u64>,
}

#[derive(Default)]
pub struct Figures([Option<u64>; NAMES.len()]);

impl Figures {
    pub fn update(&mut self, mut list: Span<'_>) {
        for _ in 0..MAX_ENTRIES {
            let mut tag = [0; 2];
            let mut value = [0; 8];
            if list.read(&mut tag).and(list.read(&mut value)).is_err() {
                return;
            }
            if let Some(figure) = self.0.get_mut(usize::from(u16::from_le_bytes(tag))) {
                *figure = Some(u64::from_le_bytes(value));
            }
        }
    }

    pub fn named(&self) -> BTreeMap<&'static str, u64> {
        let figures = NAMES.into_iter().zip(self.0);
        figures
            .filter_map(|(name, figure)| Some((name, figure?)))
            .collect()
    }
}
