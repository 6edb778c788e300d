//! Why a guest cannot be metered.

/// Why this host cannot [meter](crate::Request::meter) a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoMeter {
    /// The host itself has no counters.
    #[error("this host has no PMU; use bare metal or a VM that has performance counters")]
    NoPmu,
    /// The guest would have the hardware's counters, where perf cannot count it.
    #[error(
        "perf cannot count a guest that has the hardware's counters; use an Intel host with the \
         series `meter` of the tallyvm patches, or run without a PMU"
    )]
    Mediated,
    /// Another guest has the hardware's counters, which stops perf from counting in any guest.
    #[error(
        "perf cannot count any guest while another VM on this host has the hardware's counters; \
         use an Intel host with the series `meter` of the tallyvm patches, or stop that VM"
    )]
    BesideMediated,
    /// This process may not count a guest's kernel with perf.
    #[error(
        "this process may not use perf; give it CAP_PERFMON, set kernel.perf_event_paranoid to 1, \
         or use a kernel with the series `meter` of the tallyvm patches"
    )]
    NotAllowed,
    /// The meter would leave the guest fewer than two general counters.
    #[error("this host has too few counters for both the meter and the guest; run without a PMU")]
    TooFewCounters,
    /// The guest could change the meter's counter by running TSX transactions.
    #[error(
        "this processor's microcode uses the meter's counter for a TSX workaround; write 1 to \
         /sys/devices/cpu/allow_tsx_force_abort"
    )]
    Tsx,
}
