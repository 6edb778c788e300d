//! The ways in which KVM can provide a PMU.

use std::fmt;

/// How KVM provides a guest's counters. [`Host::plan`](crate::Host::plan) chooses it from the
/// requested [`Mode`](crate::Mode) and from what the host supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The guest has no PMU.
    None,
    /// Every access to a counter causes a VM exit, and KVM counts with perf events on the host.
    Emulated,
    /// The guest uses the hardware counters. KVM saves and restores them at every VM exit.
    Mediated,
    /// The guest uses the hardware counters. KVM saves and restores them only when the vCPU's
    /// thread leaves its host CPU. This needs the tallyvm patches.
    Passthrough,
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::None => "none",
            Self::Emulated => "emulated",
            Self::Mediated => "mediated",
            Self::Passthrough => "passthrough",
        })
    }
}
