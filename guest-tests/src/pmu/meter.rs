//! The simulator's own counts for the current physical CPU. Reading them faults on real hardware.

use std::arch::asm;
use std::io;
use std::ops::Sub;

use serde::{Deserialize, Serialize};

const RDPMC_BASE: u32 = 0x7ab0_0000;
/// The index with which RDPMC gives [`Reading::instructions`].
pub const RDPMC_INSTRUCTIONS: u32 = RDPMC_BASE + 4;
/// The reasons that [`exits_for`] knows are below this.
pub const EXIT_REASONS: u8 = 128;
const EXITS_BY_REASON: u32 = RDPMC_BASE + 0x100;
const START_PROFILE: u32 = RDPMC_BASE + 0x200;
const STOP_PROFILE: u32 = RDPMC_BASE + 0x201;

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
            instructions: rdpmc(RDPMC_INSTRUCTIONS),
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

/// The instructions that guests have retired so far.
pub fn guest_instructions() -> u64 {
    rdpmc(RDPMC_BASE + 5)
}

/// The VM exits so far with that basic exit reason, by the SDM's numbers.
pub fn exits_for(reason: u8) -> u64 {
    rdpmc(EXITS_BY_REASON + u32::from(reason))
}

/// Adds all that this physical CPU executes during `work` to what `cargo lab run --profile` writes.
pub fn profiled<T>(work: impl FnOnce() -> T) -> T {
    rdpmc(START_PROFILE);
    let value = work();
    rdpmc(STOP_PROFILE);
    value
}

/// Whether the processor has the meter, and so is the lab's. A child process takes the fault if not.
pub fn is_present() -> io::Result<bool> {
    extern "C" fn absent(_signal: i32) {
        // SAFETY: the call is async-signal-safe.
        unsafe { libc::_exit(1) }
    }
    // SAFETY: the child makes only async-signal-safe calls, and never returns.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            for fault in [libc::SIGSEGV, libc::SIGILL] {
                libc::signal(fault, absent as *const () as libc::sighandler_t);
            }
            rdpmc(RDPMC_BASE);
            libc::_exit(0);
        }
        child
    };
    let mut status = 0;
    // SAFETY: the call writes only `status`.
    if child < 0 || unsafe { libc::waitpid(child, &mut status, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(status == 0)
}

/// Executes `RDPMC`, which faults if the counter is absent or not the caller's to read.
pub fn rdpmc(counter: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: RDPMC writes only the two registers named, or faults.
    unsafe { asm!("rdpmc", in("ecx") counter, out("eax") low, out("edx") high, options(nostack)) };
    u64::from(high) << 32 | u64::from(low)
}
