//! The series into which the tallyvm patches are divided.

use std::fmt;

/// One series of the tallyvm patches. It is displayed by its name, which is that of its folder in
/// `kernel-patches/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Series {
    /// PMU passthrough, with subsets of the counters. Every other series for the PMU needs it.
    Core,
    /// The choice of which MSRs are passed through.
    MsrGroups,
    /// Leaves the PMU to the host while the guest does not count.
    LazyArming,
    /// Last branch records.
    Lbr,
    /// Makes a PMI's exits cheaper.
    Shortcut,
    /// NMI passthrough.
    Nmi,
    /// Makes a PMI's one exit cheaper under NMI passthrough.
    NmiShortcut,
    /// Saves a PMI's second exit, for a guest whose kernel has the series too.
    AutoUnmask,
    /// Saves a PMI's last exit under NMI passthrough.
    Lvtpc,
    /// The fourth fixed counter, and the top-down metrics.
    Topdown,
    /// Last branch records from Sapphire Rapids on.
    ArchLbr,
    /// Makes a write of an event selector cheaper.
    FastSelectors,
    /// Counts that a guest cannot forge, beside guests that have the hardware's counters.
    Meter,
    /// Makes it cheaper to trace a guest's system calls from outside.
    Watch,
    /// Makes vCPUs that share CPUs spin less.
    SpinBoost,
    /// Limits KVM's instruction emulator to what belongs in each context.
    EmulatorFilter,
}

/// Whether a kernel was built with a [`Series`]. Its processor may still be unable to use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The kernel has it.
    Present,
    /// The kernel lacks it.
    Absent,
    /// The kernel does not tell.
    Unknown,
}

impl Series {
    /// Every series.
    pub const ALL: &[Self] = &[
        Self::Core,
        Self::MsrGroups,
        Self::LazyArming,
        Self::Lbr,
        Self::Shortcut,
        Self::Nmi,
        Self::NmiShortcut,
        Self::AutoUnmask,
        Self::Lvtpc,
        Self::Topdown,
        Self::ArchLbr,
        Self::FastSelectors,
        Self::Meter,
        Self::Watch,
        Self::SpinBoost,
        Self::EmulatorFilter,
    ];

    /// Returns its name, such as `msr-groups`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Core => "core",
            Self::MsrGroups => "msr-groups",
            Self::LazyArming => "lazy-arming",
            Self::Lbr => "lbr",
            Self::Shortcut => "shortcut",
            Self::Nmi => "nmi",
            Self::NmiShortcut => "nmi-shortcut",
            Self::AutoUnmask => "auto-unmask",
            Self::Lvtpc => "lvtpc",
            Self::Topdown => "topdown",
            Self::ArchLbr => "arch-lbr",
            Self::FastSelectors => "fast-selectors",
            Self::Meter => "meter",
            Self::Watch => "watch",
            Self::SpinBoost => "spin-boost",
            Self::EmulatorFilter => "emulator-filter",
        }
    }
}

impl fmt::Display for Series {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
