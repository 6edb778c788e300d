//! Opens the host's KVM.

use kvm_ioctls::Kvm;

use super::amx;
use crate::error::{Error, Result};
use tallyvm_vpmu as pmu;

/// Also plans how a guest gets the PMU of `request` here, or refuses it.
pub fn open_kvm(request: &pmu::Request) -> Result<(Kvm, pmu::Plan)> {
    let kvm = Kvm::new().map_err(|cause| Error::Kvm(cause.into()))?;
    amx::request_permission();
    let plan = pmu::Host::probe(&kvm).plan(request);
    Ok((kvm, plan.map_err(pmu::Error::from)?))
}
