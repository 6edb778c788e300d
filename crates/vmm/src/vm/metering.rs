//! What a machine's guest has run, as the host has counted it.

use std::time::Duration;

use tallyvm_vpmu::{Meter, Metered};

use super::machine::{Vcpu, Vm};
use crate::error::Result;

/// A vCPU that takes longer is stuck in a device, where it is out of the guest too.
const LEAVING_PATIENCE: Duration = Duration::from_secs(1);

impl Vm {
    /// All that the guest has run since it booted, or `None` if it is not
    /// [metered](crate::pmu::Request::meter). A clone goes on from
    /// [its snapshot's totals](crate::Snapshot::metered).
    ///
    /// The totals are exact while the machine is [paused](Self::pause), and once it has ended.
    /// Otherwise they can be some tens of milliseconds behind.
    pub fn metered(&self) -> Result<Option<Metered>> {
        Ok(self
            .metered_since_start()?
            .map(|own| self.metered_before + own))
    }

    /// As [`metered`](Self::metered), but a clone starts from zero.
    pub fn metered_since_start(&self) -> Result<Option<Metered>> {
        if !self.plan.is_metered() {
            return Ok(None);
        }
        self.threads.lifecycle.let_vcpus_leave(LEAVING_PATIENCE);
        self.vcpus.iter().map(Vcpu::metered).sum()
    }
}

impl Vcpu {
    /// Its part of [`Vm::metered_since_start`].
    pub fn metered(&self) -> Result<Option<Metered>> {
        Ok(self.meter.as_ref().map(Meter::read).transpose()?)
    }
}
