//! The simulator's own counts for the current physical CPU. Reading them faults on real hardware.

use std::arch::asm;
use std::ops::Sub;

use serde::{Deserialize, Serialize};

const RDPMC_BASE: u32 = 0x7ab0_0000;

/// The meter's counts, host and guest together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// VM exits.
    pub exits: u64,
    /// PMIs raised.
    pub pmis: u64,
    /// MSR reads that reached the hardware, RDPMC included.
    pub msr_reads: u64,
    /// MSR writes that reached the hardware.
    pub msr_writes: u64,
    /// Instructions retired.
    pub instructions: u64,
}

impl Reading {
    /// Reads the meter.
    pub fn now() -> Self {
        Self {
            exits: rdpmc(RDPMC_BASE),
            pmis: rdpmc(RDPMC_BASE + 1),
            msr_reads: rdpmc(RDPMC_BASE + 2),
            msr_writes: rdpmc(RDPMC_BASE + 3),
            instructions: rdpmc(RDPMC_BASE + 4),
        }
    }

    /// What `work` adds to the meter. The caller must stay on one physical CPU.
    pub fn of(work: impl FnOnce()) -> Self {
        let before = Self::now();
        work();
        Self::now() - before
    }

    /// MSR reads and writes together.
    pub fn msr_accesses(&self) -> u64 {
        self.msr_reads + self.msr_writes
    }
}

impl Sub for Reading {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            exits: self.exits - earlier.exits,
            pmis: self.pmis - earlier.pmis,
            msr_reads: self.msr_reads - earlier.msr_reads,
            msr_writes: self.msr_writes - earlier.msr_writes,
            instructions: self.instructions - earlier.instructions,
        }
    }
}

/// Executes `RDPMC`, which faults if the counter is absent or not the caller's to read.
pub fn rdpmc(counter: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: RDPMC writes only the two registers named, or faults.
    unsafe { asm!("rdpmc", in("ecx") counter, out("eax") low, out("edx") high, options(nostack)) };
    u64::from(high) << 32 | u64::from(low)
}
