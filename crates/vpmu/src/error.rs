//! Why a guest cannot have the PMU that was asked for.

use std::io;

use crate::nmi::host::Verdict;

/// A request that this host cannot meet. The message gives the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The host itself has no counters.
    #[error(
        "this host has no PMU to give to a guest; use bare metal or a VM that has performance \
         counters, or run without a PMU"
    )]
    NoPmu,
    /// The administrator has switched KVM's PMU support off.
    #[error("KVM's PMU support is switched off; boot the host with kvm.enable_pmu=1")]
    DisabledInKvm,
    /// The CPU has cores of two kinds, with different counters.
    #[error(
        "KVM gives guests no PMU on a CPU with hybrid cores; disable the efficiency cores in the \
         firmware, use another host, or run without a PMU"
    )]
    HybridCpu,
    /// The kernel has neither the patch series nor the mediated vPMU in force.
    #[error(
        "PMU passthrough is not available on this host kernel; install a kernel with the tallyvm \
         patches and boot it with {module}.enable_mediated_pmu=1, or use KVM's slower emulated \
         counters (--pmu)"
    )]
    NoPassthrough {
        /// The KVM module for this host's CPU vendor.
        module: &'static str,
    },
    /// The host's NMI watchdog counts in guests too, so the PMU cannot be handed over.
    #[error(
        "the host's NMI watchdog holds a performance counter; switch it off with \
         `sysctl kernel.nmi_watchdog=0`"
    )]
    NmiWatchdog,
    /// Some host perf event counts in guests too, so the PMU cannot be handed over.
    #[error(
        "a perf event on the host also counts inside guests, so the PMU cannot be handed over; \
         stop it, or open it with exclude_guest (perf's :H modifier), and check that \
         kernel.nmi_watchdog is 0"
    )]
    HostEvents,
    /// The host is not fit for NMI passthrough.
    #[error("NMI passthrough is not available: {}", list_findings(.0))]
    UnfitForNmis(Verdict),
}

fn list_findings(verdict: &Verdict) -> String {
    Vec::from_iter(verdict.findings().iter().map(ToString::to_string)).join(". Also, ")
}

/// A failure to set up or inspect a guest's PMU.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host cannot meet the request.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// KVM dropped the VM's PMU while it created the first vCPU.
    #[error(
        "KVM withdrew the VM's PMU; create the in-kernel interrupt controller before the first vCPU"
    )]
    Withdrawn,
    /// KVM rejected a call that the host's capabilities promised.
    #[error("KVM failed to {action}")]
    Kvm {
        /// What was asked of KVM.
        action: &'static str,
        /// KVM's answer.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn kvm<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Kvm {
            action,
            source: source.into(),
        }
    }
}
