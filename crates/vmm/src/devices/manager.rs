//! Makes a machine's devices, finds them by name, and saves and restores them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bus::DeviceBus;
use super::legacy::{Legacy, LegacyState};
use super::virtio::{
    Attacher, DriverFault, Handles, MmioState, balloon, block, entropy, fs, net, vsock,
};
use crate::arch::x86::MmioSlot;
use crate::config::Machine;
use crate::error::{Context, Result};
use crate::runtime::vcpu::Bus;

/// Each adds the devices of its kind that the machine has. At boot they get their slots in this
/// order, in which Linux names them.
const VIRTIO_KINDS: &[fn(&Machine, &mut Attacher<'_>) -> Result<()>] = &[
    block::attach,
    net::attach,
    vsock::attach,
    entropy::attach,
    balloon::attach,
    fs::attach,
];

pub struct DeviceManager {
    bus: Arc<DeviceBus>,
    handles: Handles,
}

/// The devices in a snapshot.
#[derive(Debug, Deserialize, Serialize)]
pub struct DevicesState {
    pub legacy: LegacyState,
    /// By the devices' names.
    pub virtio: BTreeMap<String, MmioState>,
}

impl DevicesState {
    /// The slot of each device, by its name.
    pub fn slots(&self) -> BTreeMap<String, u32> {
        let devices = self.virtio.iter();
        devices.map(|(name, it)| (name.clone(), it.slot)).collect()
    }
}

impl DeviceManager {
    pub fn new(machine: &Machine, legacy: Legacy, mut attacher: Attacher<'_>) -> Result<Self> {
        for attach in VIRTIO_KINDS {
            attach(machine, &mut attacher)?;
        }
        let (virtio, handles) = attacher.finish();
        Ok(Self {
            bus: Arc::new(DeviceBus { legacy, virtio }),
            handles,
        })
    }

    pub fn bus(&self) -> Arc<dyn Bus> {
        self.bus.clone()
    }

    pub fn legacy(&self) -> &Legacy {
        &self.bus.legacy
    }

    pub fn virtio_slots(&self) -> Vec<MmioSlot> {
        self.bus.virtio.iter().map(|device| device.slot).collect()
    }

    /// The handle that the device of this name has registered, if it is a `T`.
    pub fn get<T: 'static>(&self, name: &str) -> Option<&T> {
        self.handles.get(name)?.downcast_ref()
    }
}

/// The machine must be paused for each of these.
impl DeviceManager {
    /// Also has the host's disks catch up with what the guest has written.
    pub fn save(&self) -> Result<DevicesState> {
        let mut virtio = BTreeMap::new();
        for device in &self.bus.virtio {
            device.core.flush().context("flush a drive")?;
            let state = device.save().context("save a device")?;
            virtio.insert(device.name.clone(), state);
        }
        Ok(DevicesState {
            legacy: self.bus.legacy.save(),
            virtio,
        })
    }

    /// The legacy devices were made from their state. The interrupt controllers must be restored
    /// already.
    pub fn restore(&self, state: &DevicesState) -> Result<(), DriverFault> {
        for device in &self.bus.virtio {
            device.restore(state.virtio.get(&device.name).ok_or(DriverFault)?)?;
        }
        Ok(())
    }

    pub fn mark_held_buffers_dirty(&self) {
        for device in &self.bus.virtio {
            device.core.mark_held_buffers_dirty();
        }
    }
}
