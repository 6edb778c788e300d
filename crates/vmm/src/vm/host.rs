//! What this host can give a guest.

use kvm_ioctls::Kvm;

use super::builder::create_vm;
use crate::arch::x86;
use crate::config::{EmulatorFilter, SpinBoost};
use crate::error::Result;
use crate::runtime::placement;
use tallyvm_vpmu as pmu;

/// Tells whether this host can run a guest with that PMU now, and if so how.
pub fn probe(request: &pmu::Request) -> Result<pmu::Plan> {
    let (kvm, mut plan) = x86::open_kvm(request)?;
    placement::choose(&mut plan, 1, &[])?;
    plan.rehearse(&kvm)?;
    Ok(plan)
}

/// Tells whether this host can give a guest these mitigations.
pub fn check_spin_boost(boost: SpinBoost) -> Result<()> {
    let (kvm, _) = x86::open_kvm(&pmu::Request::default())?;
    x86::set_spin_boost(&create_vm(&kvm)?, boost)
}

/// Tells whether this host can give a guest this filter.
pub fn check_emulator_filter(filter: EmulatorFilter) -> Result<()> {
    let (kvm, _) = x86::open_kvm(&pmu::Request::default())?;
    x86::set_emulator_filter(&kvm, &create_vm(&kvm)?, filter)
}

/// The counters that a guest with a PMU gets on this host, if any.
pub fn guest_counters() -> Option<pmu::Counters> {
    pmu::Host::probe(&Kvm::new().ok()?).counters()
}

/// Each series of the tallyvm patches, and whether this host's kernel has it. `None` without KVM.
pub fn kernel_series() -> Option<Vec<(pmu::Series, pmu::Presence)>> {
    let host = pmu::Host::probe(&Kvm::new().ok()?);
    let all = pmu::Series::ALL.iter();
    Some(all.map(|&series| (series, host.series(series))).collect())
}

/// Whether this host is fit for NMI passthrough: on which CPUs, or why not. `None` without KVM.
pub fn nmi_verdict() -> Option<pmu::nmi::host::Verdict> {
    Some(pmu::Host::probe(&Kvm::new().ok()?).nmi_verdict())
}
