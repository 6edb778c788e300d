//! Routes a vCPU's accesses to the devices.

use super::legacy::Legacy;
use super::virtio::MmioTransport;
use crate::arch::x86::MmioSlot;
use crate::error::Result;
use crate::exit::Exit;
use crate::runtime::vcpu::Bus;

/// As on a PC, where there is no device reads give all ones and writes do nothing.
pub struct DeviceBus {
    pub legacy: Legacy,
    /// In the order of their slots.
    pub virtio: Vec<MmioTransport>,
}

impl DeviceBus {
    fn virtio_at(&self, address: u64) -> Option<(&MmioTransport, u32)> {
        let (index, offset) = MmioSlot::locate(address)?;
        Some((self.virtio.get(index)?, offset))
    }
}

impl Bus for DeviceBus {
    fn read_port(&self, port: u16, data: &mut [u8]) {
        self.legacy.read_port(port, data);
    }

    fn write_port(&self, port: u16, data: &[u8]) -> Result<Option<Exit>> {
        self.legacy.write_port(port, data)
    }

    fn read_memory(&self, address: u64, data: &mut [u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    fn write_memory(&self, address: u64, data: &[u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => device.write(offset, data),
            None => self.legacy.write_memory(address, data),
        }
    }
}
