//! A running machine's vsock, entropy device and balloon, of each of which it has one at most.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use kvm_ioctls::VmFd;

use crate::devices::Bus;
use crate::devices::virtio::{BalloonDevice, EntropyDevice, Transport, VsockDevice};
use crate::error::{Error, Result};
use crate::lifecycle::Threads;
use crate::sandbox::Role;
use crate::{Balloon, BalloonStatistics, EntropyStatistics, Machine, Vm, VsockStatistics};

#[derive(Default)]
pub struct SmallDevices {
    pub vsock: Option<Arc<Transport<VsockDevice>>>,
    entropy: Option<Arc<Transport<EntropyDevice>>>,
    balloon: Option<Arc<Transport<BalloonDevice>>>,
}

impl SmallDevices {
    pub fn attach(
        machine: &Machine,
        vm: &VmFd,
        bus: &mut Bus,
        threads: &mut Threads,
    ) -> Result<Self> {
        let mut devices = Self::default();
        if machine.vsock.is_some() || machine.has_agent {
            let vsock = VsockDevice::new(machine.vsock.as_ref(), machine.has_agent)?;
            let role = machine.vsock.as_ref().map_or(Role::Agent, |_| Role::Vsock);
            devices.vsock = Some(bus.add_virtio(vm, "vsock", role, vsock, threads)?);
        }
        if let Some(settings) = &machine.entropy {
            let (entropy, role) = (EntropyDevice::new(settings), Role::Entropy);
            devices.entropy = Some(bus.add_virtio(vm, "entropy", role, entropy, threads)?);
        }
        if let Some(settings) = machine.balloon {
            let balloon = BalloonDevice::new(settings, machine.memory_mib);
            devices.balloon =
                Some(bus.add_virtio(vm, "balloon", Role::Balloon, balloon, threads)?);
        }
        Ok(devices)
    }

    pub fn call_agent(&self, socket: OwnedFd) -> Result<()> {
        present(&self.vsock, "vsock device")?.update(|vsock| vsock.call_agent(socket));
        Ok(())
    }

    fn balloon(&self) -> Result<&Transport<BalloonDevice>> {
        present(&self.balloon, "balloon")
    }
}

fn present<'a, T>(device: &'a Option<Arc<T>>, kind: &str) -> Result<&'a T> {
    let absent = || Error::Config(format!("this VM has no {kind}; configure one before boot"));
    device.as_deref().ok_or_else(absent)
}

/// Each of these fails if the machine lacks the device.
impl Vm {
    /// The balloon's settings, with the changes made since the start.
    pub fn balloon(&self) -> Result<Balloon> {
        Ok((self.small_devices.balloon()?).inspect(BalloonDevice::settings))
    }

    /// Asks the guest to give up this much of its memory in all, and does not wait for it to.
    pub fn resize_balloon(&self, target_mib: u32) -> Result<()> {
        (self.small_devices.balloon()?).update(|balloon| balloon.resize(target_mib))
    }

    /// The balloon's size and the guest's latest figures, if it has an interval for them.
    pub fn balloon_statistics(&self) -> Result<BalloonStatistics> {
        (self.small_devices.balloon()?).inspect(BalloonDevice::statistics)
    }

    /// Asks the guest for its figures now, and then at this interval. Statistics cannot be
    /// switched on or off this way.
    pub fn set_balloon_interval(&self, interval: Duration) -> Result<()> {
        (self.small_devices.balloon()?).update(|balloon| balloon.set_statistics_interval(interval))
    }

    /// What vsock has carried so far.
    pub fn vsock_statistics(&self) -> Result<VsockStatistics> {
        let vsock = present(&self.small_devices.vsock, "vsock device")?;
        Ok(vsock.inspect(VsockDevice::statistics))
    }

    /// What the entropy device has given so far.
    pub fn entropy_statistics(&self) -> Result<EntropyStatistics> {
        let entropy = present(&self.small_devices.entropy, "entropy device")?;
        Ok(entropy.inspect(|entropy| entropy.statistics))
    }
}
