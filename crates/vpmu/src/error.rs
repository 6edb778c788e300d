//! Why a guest cannot have the PMU that was asked for.

use std::io;

use crate::nmi::host::Verdict;
use crate::{Counters, Event, Filter, NoLbr};

/// A request that this host cannot meet. The message gives the cause and then, after a semicolon,
/// the remedy. It names no flag or key of any program's.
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
         counters"
    )]
    NoPassthrough {
        /// The KVM module for this host's CPU vendor.
        module: &'static str,
    },
    /// The kernel offers no passthrough of the series', and this process, in a jail perhaps,
    /// cannot see whether the mediated vPMU is in force.
    #[error(
        "this host kernel does not offer the tallyvm patches' PMU passthrough, and without /sys \
         nothing tells whether KVM's mediated vPMU can stand in; mount \
         /sys/module/{module}/parameters here, or use KVM's own counters"
    )]
    NoSysfs {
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
    /// The kernel has an earlier series, without a flag that the request needs.
    #[error(
        "this host kernel's tallyvm patches are too old for a counter subset or a choice of \
         MSRs; install the current ones"
    )]
    OldPatches,
    /// The request has settings for a PMU, and [`Mode::Off`](crate::Mode::Off).
    #[error(
        "a counter subset, an event filter and last branch records need a PMU; choose a mode \
         that has one"
    )]
    SettingsWithoutPmu,
    /// The subset would leave a Linux guest without a PMU.
    #[error(
        "a guest needs two general counters, or Linux may ignore its PMU; ask for gp=2 or more"
    )]
    TooFewCounters,
    /// The subset is larger than what KVM offers, which is this.
    #[error(
        "a guest on this host gets at most {general} general and {fixed} fixed counters; ask for \
         no more than gp={general},fixed={fixed}",
        general = .0.general,
        fixed = .0.fixed
    )]
    TooManyCounters(Counters),
    /// CPUID has no way to describe the subset.
    #[error(
        "an AMD processor without PerfMonV2 can tell a guest only of 4 general counters or of \
         all; ask for gp=4, or use a host with Zen 4 or later"
    )]
    SubsetOnOldAmd,
    /// MSR groups were chosen in a mode that has no such choice.
    #[error("only PMU passthrough has a choice of MSRs; use it, or leave the choice out")]
    MsrsWithoutPassthrough,
    /// MSR groups were chosen where the mediated vPMU would stand in.
    #[error(
        "KVM's mediated vPMU has no choice of MSRs; use an Intel host with the tallyvm patches, \
         or leave the choice out"
    )]
    MsrsWithoutPatches,
    /// Selectors that skip exits would bypass the filter.
    #[error(
        "KVM cannot filter the events of a guest that writes its selectors without an exit; take \
         selectors out of the MSR groups, or drop the filter"
    )]
    SelectorsWithFilter,
    /// Selectors that skip exits would show the guest what else runs on its core.
    #[error(
        "a guest that writes its selectors without an exit could set AnyThread and count what \
         runs on the sibling hyperthread; boot the host with nosmt=force, or take selectors out \
         of the MSR groups"
    )]
    SelectorsWithSmt,
    /// KVM lacks `KVM_CAP_PMU_EVENT_MASKED_EVENTS`.
    #[error("this host's KVM cannot filter events by mask; use Linux 6.3 or later")]
    NoFilter,
    /// The host has no event of that name.
    #[error(
        "this host has no hardware event named {0}; use one of perf's names, such as cycles, \
         instructions or branch-misses, or a raw code such as r20c4"
    )]
    UnknownEvent(Event),
    /// The event differs from others in more than KVM's filter looks at.
    #[error(
        "KVM filters by event select and unit mask alone, and {0} has more to it; give a raw \
         code with only those, such as r20c4, which stands for all its variants"
    )]
    UnfilterableEvent(Event),
    /// The filter needs this many entries, which is more than [`Filter::MAX_ENTRIES`].
    #[error(
        "the event filter needs {0} entries, and KVM takes at most {max}; name fewer events",
        max = Filter::MAX_ENTRIES
    )]
    FilterTooLong(usize),
    /// The guest cannot have last branch records.
    #[error("last branch records are not available: {0}")]
    NoLbr(NoLbr),
}

fn list_findings(verdict: &Verdict) -> String {
    Vec::from_iter(verdict.findings().iter().map(ToString::to_string)).join(". Also, ")
}

/// Text that does not spell a setting. The message says what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub(crate) &'static str);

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
    /// KVM does not take a value that was saved.
    #[error("KVM refuses the value {value:#x} for MSR {index:#x}")]
    Msr {
        /// The register.
        index: u32,
        /// What it held.
        value: u64,
    },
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
