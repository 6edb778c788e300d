//! The devices, and the bus that routes a vCPU's accesses to them.

mod console;
#[cfg(test)]
pub mod intercept;
pub mod keyboard;
mod legacy;
mod pc;
pub mod rtc;
pub mod virtio;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use kvm_ioctls::VmFd;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub use console::Console;
pub use legacy::{BootSignal, Legacy, LegacyState};

use crate::error::{Context, Result};
use crate::lifecycle::Threads;
use crate::sandbox::Role;
use crate::x86::layout;
use crate::x86::memory::GuestMemoryMmap;

/// As on a PC, where there is no device reads give all ones and writes do nothing.
pub struct Bus {
    pub legacy: Legacy,
    pub virtio: Vec<Arc<virtio::Transport>>,
    memory: GuestMemoryMmap,
}

impl Bus {
    pub fn new(legacy: Legacy, memory: &GuestMemoryMmap) -> Self {
        Self {
            legacy,
            virtio: Vec::new(),
            memory: memory.clone(),
        }
    }

    /// Gives `device` the next slot, and a thread of that name.
    pub fn add_virtio<D: virtio::Device + 'static>(
        &mut self,
        vm: &VmFd,
        name: &str,
        role: Role,
        device: D,
        threads: &mut Threads,
    ) -> Result<Arc<virtio::Transport<D>>> {
        let index = u32::try_from(self.virtio.len()).map_err(io::Error::other);
        let slot = virtio::Slot::new(index.context("add a device")?, self.legacy.chipset);
        let (interrupt, memory) = (interrupt(vm, slot.irq)?, self.memory.clone());
        let transport = Arc::new(virtio::Transport::new(slot, device, memory, interrupt)?);
        transport.connect(vm, &threads.lifecycle)?;
        let served: Arc<virtio::Transport> = transport.clone();
        self.virtio.push(Arc::clone(&served));
        threads.spawn(name.into(), role, move |lifecycle| served.serve(lifecycle))?;
        Ok(transport)
    }

    pub fn virtio_slots(&self) -> Vec<virtio::Slot> {
        self.virtio.iter().map(|device| device.slot).collect()
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => device.write(offset, data),
            None => self.legacy.write_memory(address, data),
        }
    }

    fn virtio_at(&self, address: u64) -> Option<(&virtio::Transport, u32)> {
        let offset = (u32::try_from(address).ok()?).checked_sub(layout::VIRTIO_START)?;
        let device = self.virtio.get((offset / layout::VIRTIO_SIZE) as usize)?;
        Some((device, offset % layout::VIRTIO_SIZE))
    }
}

fn event() -> Result<EventFd> {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).context("create an eventfd")
}

/// An event that raises `irq` in the guest.
fn interrupt(vm: &VmFd, irq: u32) -> Result<EventFd> {
    let event = event()?;
    (vm.register_irqfd(&event, irq)).context("connect a device's interrupt")?;
    Ok(event)
}

/// `EventFd` does not implement `AsFd`.
fn borrow(event: &EventFd) -> BorrowedFd<'_> {
    // SAFETY: the descriptor stays open for as long as `event` is borrowed.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}
