//! The registers and bits that only these tests use, and which counters there are.

use std::arch::x86_64::__cpuid;

use tallyvm_guest_tests::pmu::msr::{EVENT_BRANCHES, EVTSEL_EN, EVTSEL_OS};

pub const COUNT_BRANCHES: u64 = EVENT_BRANCHES | EVTSEL_OS | EVTSEL_EN;
/// The hardware has this selector bit, and KVM reserves it.
pub const ANY_THREAD: u64 = 1 << 21;
pub const FIXED_RING_0: u64 = 1;
pub const COUNTER_MASK: u64 = (1 << 48) - 1;

pub const RDPMC_FIXED: u32 = 1 << 30;
pub const RDPMC_METRICS: u32 = 1 << 29;
pub const PERF_METRICS: u32 = 0x329;
/// In the global registers.
pub const METRICS_BIT: u64 = 1 << 48;

/// A number of counters of each kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub general: u32,
    pub fixed: u32,
}

impl Layout {
    pub const SMALL: Self = Self {
        general: 2,
        fixed: 1,
    };

    /// The hardware's on the host, and its own in a guest.
    pub fn here() -> Self {
        let leaf = __cpuid(0xa);
        Self {
            general: leaf.eax >> 8 & 0xff,
            fixed: leaf.edx & 0x1f,
        }
    }

    /// The most that KVM gives a guest.
    pub fn offered() -> Self {
        let Self { general, fixed } = Self::here();
        Self {
            general,
            fixed: fixed.min(3),
        }
    }

    pub fn subset(self) -> tallyvm_vpmu::Subset {
        let Self { general, fixed } = self;
        format!("gp={general},fixed={fixed}").parse().unwrap()
    }

    /// These counters' bits in the global registers.
    pub fn global_bits(self) -> u64 {
        ((1 << self.general) - 1) | ((1 << self.fixed) - 1) << 32
    }

    /// `FIXED_CTR_CTRL` with `field` for each of these fixed counters.
    pub fn fixed_control(self, field: u64) -> u64 {
        (0x1111 * field) & ((1 << (4 * self.fixed)) - 1)
    }

    pub fn has_metrics(self) -> bool {
        self.fixed > 3
    }
}
