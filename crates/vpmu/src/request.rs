//! What a VM's owner asks for.

use tallyvm_nmi::Policy;

/// How a guest gets its performance counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// No PMU at all, at no cost.
    #[default]
    Off,
    /// KVM's own vPMU: emulated, or mediated if the host has that switched on.
    Kvm,
    /// Counter MSRs without exits, switched only when the vCPU leaves the CPU.
    Passthrough,
    /// [`Passthrough`](Self::Passthrough), and PMIs without an exit. For trusted guests only.
    NmiPassthrough(Policy),
}

/// The PMU that a VM should have. The default is none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// How the guest gets its counters.
    pub mode: Mode,
}

impl Request {
    /// Asks for all the counters that the host can give in `mode`.
    pub fn new(mode: Mode) -> Self {
        Self { mode }
    }
}
