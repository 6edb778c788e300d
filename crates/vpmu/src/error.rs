//! Why a guest cannot have the PMU that was asked for.

use std::io;

use tallyvm_events::Processor;

use crate::nmi::host::Verdict;
use crate::{Counters, Event, Filter, NoLbr, NoMeter, Series};

/// Why this host cannot meet a request. The message has the form `cause; remedy`. It names no
/// command-line flag or configuration key, so that each program can add its own.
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
    /// The kernel lacks the tallyvm patches' passthrough, and KVM's mediated vPMU is not enabled.
    #[error(
        "PMU passthrough is not available on this host kernel; install a kernel with the tallyvm \
         patches (the series `core`) and boot it with {module}.enable_mediated_pmu=1, or use \
         KVM's slower emulated counters"
    )]
    NoPassthrough {
        /// The KVM module for this host's CPU vendor.
        module: &'static str,
    },
    /// The kernel lacks the tallyvm patches' passthrough. The mediated vPMU might replace it, but
    /// this process cannot read `/sys` to find out, as happens in a jail.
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
         `sysctl kernel.nmi_watchdog=0`, or build the kernel with \
         CONFIG_HARDLOCKUP_DETECTOR_PREFER_BUDDY, whose watchdog needs none"
    )]
    NmiWatchdog,
    /// Some host perf event counts in guests too, so the PMU cannot be handed over.
    #[error(
        "a perf event on the host also counts inside guests, so the PMU cannot be handed over; \
         stop it, or open it with exclude_guest (perf's :H modifier), and check that \
         kernel.nmi_watchdog is 0 or that the kernel has CONFIG_HARDLOCKUP_DETECTOR_BUDDY"
    )]
    HostEvents,
    /// The host cannot offer NMI passthrough, for the reasons in the verdict.
    #[error("NMI passthrough is not available: {}", list_findings(.0))]
    UnfitForNmis(Verdict),
    /// The kernel has an older version of the tallyvm patches, which lacks counter subsets.
    #[error(
        "this host kernel's tallyvm patches are too old for a counter subset; install the current \
         ones"
    )]
    OldPatches,
    /// The request has PMU settings, but its mode is [`Mode::Off`](crate::Mode::Off).
    #[error(
        "a counter subset, an event filter and last branch records need a PMU; choose a mode \
         that has one"
    )]
    SettingsWithoutPmu,
    /// The request is for fewer than two general counters, and Linux may ignore such a PMU.
    #[error(
        "a guest needs two general counters, or Linux may ignore its PMU; ask for gp=2 or more"
    )]
    TooFewCounters,
    /// The request is for more counters than KVM offers. The value is what KVM does offer.
    #[error(
        "a guest on this host gets at most {general} general and {fixed} fixed counters; ask for \
         no more than gp={general},fixed={fixed}",
        general = .0.general,
        fixed = .0.fixed
    )]
    TooManyCounters(Counters),
    /// This AMD processor's CPUID cannot describe the requested number of counters.
    #[error(
        "an AMD processor without PerfMonV2 can tell a guest only of 4 general counters or of \
         all; ask for gp=4, or use a host with Zen 4 or later"
    )]
    SubsetOnOldAmd,
    /// The request chooses MSR groups, which only the passthrough modes allow.
    #[error("only PMU passthrough has a choice of MSRs; use it, or leave the choice out")]
    MsrsWithoutPassthrough,
    /// The request chooses MSR groups, but this host would fall back to the mediated vPMU.
    #[error(
        "KVM's mediated vPMU has no choice of MSRs; use an Intel host with the series \
         `msr-groups` of the tallyvm patches, or leave the choice out"
    )]
    MsrsWithoutPatches,
    /// The request has an event filter and also passes the event selectors through, which would let
    /// the guest bypass the filter.
    #[error(
        "KVM cannot filter the events of a guest that writes its selectors without an exit; take \
         selectors out of the MSR groups, or drop the filter"
    )]
    SelectorsWithFilter,
    /// The request passes the event selectors through on a host with hyperthreading, which would
    /// let the guest count what runs on the sibling hyperthread.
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
        "this host has no hardware event named {0}; {advice}",
        advice = advice(.0)
    )]
    UnknownEvent(Event),
    /// The event's definition has fields other than the event select and the unit mask, and KVM's
    /// filter cannot match those.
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
    /// The filter names an event of another processor, or has terms that mean nothing here.
    #[error(transparent)]
    UnavailableEvent(tallyvm_events::Error),
    /// The kernel has the tallyvm patches, but not the series that a setting needs. For NMI
    /// passthrough and last branch records, [`UnfitForNmis`](Self::UnfitForNmis) and
    /// [`NoLbr`](Self::NoLbr) say so instead.
    #[error(
        "this host kernel lacks the series `{0}` of the tallyvm patches; install a kernel that has \
         it, or leave out the setting that needs it"
    )]
    MissingSeries(Series),
    /// The request passes the LVTPC through, but its mode is not NMI passthrough.
    #[error(
        "a guest can write its LVTPC without an exit only with NMI passthrough; use that, or take \
         lvtpc out of the MSR groups"
    )]
    LvtpcWithoutNmis,
    /// The request passes the LVTPC through, but the host's local APICs are in xAPIC mode.
    #[error(
        "a guest can write its LVTPC without an exit only on a host in x2APIC mode; enable x2APIC \
         and interrupt remapping in the firmware, or take lvtpc out of the MSR groups"
    )]
    LvtpcWithoutX2apic,
    /// The request passes the LVTPC through, and the administrator has not allowed that.
    #[error(
        "a guest that writes its LVTPC without an exit can stall or crash the host, and the \
         administrator has not allowed it; set kvm.allow_lvtpc_passthrough=1 if every user of \
         /dev/kvm is trusted like root, or take lvtpc out of the MSR groups"
    )]
    LvtpcNotAllowed,
    /// The guest is to count top-down events, and its PMU [has none](crate::Plan::has_topdown).
    #[error(
        "the guest has no top-down metrics; use PMU passthrough with all the fixed counters, on a \
         host from Ice Lake on whose kernel has the series `topdown`"
    )]
    NoTopdown,
    /// The guest cannot be metered.
    #[error("the guest cannot be metered: {0}")]
    NoMeter(NoMeter),
}

fn advice(unknown: &Event) -> String {
    let name = unknown.to_string();
    let mut near = Processor::host().near(&name);
    // A software event is nearest to itself.
    near.retain(|it| *it != name);
    tallyvm_events::Error::advice(&near)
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
    /// KVM rejected a saved register value while it was being restored.
    #[error("KVM refuses the value {value:#x} for MSR {index:#x}")]
    Msr {
        /// The register.
        index: u32,
        /// The saved value.
        value: u64,
    },
    /// A call to KVM failed.
    #[error("KVM failed to {action}")]
    Kvm {
        /// What was asked of KVM.
        action: &'static str,
        /// KVM's answer.
        source: io::Error,
    },
    /// A call to perf for the meter failed.
    #[error("perf failed to meter the guest")]
    Meter(#[source] io::Error),
    /// perf has had no counter for the meter at some time, so the totals are unknown.
    #[error(
        "the meter has missed some of the guest's work, for lack of a counter; stop the host's \
         other pinned perf events, and keep the vCPUs on cores of one kind"
    )]
    MeterInterrupted,
}

impl Error {
    pub(crate) fn kvm<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Kvm {
            action,
            source: source.into(),
        }
    }
}
