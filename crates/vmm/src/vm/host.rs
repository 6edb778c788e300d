//! What this host can give a guest.

use kvm_ioctls::Kvm;

use crate::arch::x86;
use crate::error::Result;
use crate::runtime::placement;
use tallyvm_vpmu as pmu;

/// Tells whether this host can run a guest with that PMU now, and if so how.
pub fn probe(request: &pmu::Request) -> Result<pmu::Plan> {
    let (kvm, plan) = x86::open_kvm(request)?;
    placement::choose(&plan, &[])?;
    plan.rehearse(&kvm)?;
    Ok(plan)
}

/// The counters that a guest with a PMU gets on this host, if any.
pub fn guest_counters() -> Option<pmu::Counters> {
    pmu::Host::probe(&Kvm::new().ok()?).counters()
}

/// Whether this host is fit for NMI passthrough: on which CPUs, or why not. `None` without KVM.
pub fn nmi_verdict() -> Option<pmu::nmi::host::Verdict> {
    Some(pmu::Host::probe(&Kvm::new().ok()?).nmi_verdict())
}
