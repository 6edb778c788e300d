//! A monitor's resident memory.

use std::fs;

use anyhow::{Result, ensure};

/// In KiB.
#[derive(Default)]
pub struct Resident {
    pub guest: u64,
    /// All but the guest's.
    pub own: u64,
    /// The part of `own` that no other monitor shares.
    pub own_anonymous: u64,
}

impl Resident {
    /// The guest's memory is told from the monitor's own by the size of its mapping. If the kernel
    /// has merged that with a neighbour, as it does Firecracker's, the neighbour counts as the guest's.
    pub fn of(process: u32, guest_mib: u64) -> Result<Self> {
        let mappings = fs::read_to_string(format!("/proc/{process}/smaps"))?;
        let kib = |field: &'static str| {
            mappings
                .lines()
                .filter_map(move |line| line.strip_prefix(field))
                .flat_map(|value| value.trim_end_matches("kB").trim().parse::<u64>())
        };
        let mut sums = Self::default();
        let mut guests = 0;
        for ((size, resident), anonymous) in kib("Size:").zip(kib("Rss:")).zip(kib("Anonymous:")) {
            if size >= guest_mib << 10 {
                sums.guest = resident;
                guests += 1;
            } else {
                sums.own += resident;
                sums.own_anonymous += anonymous;
            }
        }
        ensure!(
            guests == 1,
            "{guests} of the monitor's mappings could hold the guest's memory"
        );
        Ok(sums)
    }
}
