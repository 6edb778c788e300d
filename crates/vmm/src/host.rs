//! The host's KVM.

use kvm_ioctls::Kvm;

use crate::error::{Error, Result};
use crate::pmu;

/// Tells whether this host can run a guest with that PMU now, and if so how.
pub fn probe(request: &pmu::Request) -> Result<pmu::Plan> {
    let (kvm, plan) = open(request)?;
    plan.rehearse(&kvm)?;
    Ok(plan)
}

/// The counters that a guest with a PMU gets on this host, if any.
pub fn guest_counters() -> Option<pmu::Counters> {
    pmu::Host::probe(&Kvm::new().ok()?).counters()
}

pub(crate) fn open(request: &pmu::Request) -> Result<(Kvm, pmu::Plan)> {
    let kvm = Kvm::new().map_err(|cause| Error::Kvm(cause.into()))?;
    let plan = pmu::Host::probe(&kvm).plan(request);
    Ok((kvm, plan.map_err(pmu::Error::from)?))
}
