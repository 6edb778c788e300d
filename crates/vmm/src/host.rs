//! The host's KVM.

use kvm_ioctls::Kvm;

use crate::error::{Error, Result};
use crate::{placement, pmu, x86};

/// Tells whether this host can run a guest with that PMU now, and if so how.
pub fn probe(request: &pmu::Request) -> Result<pmu::Plan> {
    let (kvm, plan) = open(request)?;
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

pub(crate) fn open(request: &pmu::Request) -> Result<(Kvm, pmu::Plan)> {
    let kvm = Kvm::new().map_err(|cause| Error::Kvm(cause.into()))?;
    x86::amx::request_permission();
    let plan = pmu::Host::probe(&kvm).plan(request);
    Ok((kvm, plan.map_err(pmu::Error::from)?))
}
