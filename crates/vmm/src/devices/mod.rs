//! The devices, and the bus that routes a vCPU's accesses to them.

mod console;
pub mod virtio;

use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use kvm_ioctls::VmFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub use console::Console;

use crate::error::{Context, Result};
use crate::lifecycle::{Exit, Threads};
use crate::x86::layout;

const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF_COMMAND: u8 = layout::SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;

/// No error bits, for Linux would blame every stray NMI on them and never hand one to its host.
/// The bit that is set says that the absent timer 2 has run out, so that nobody waits for it.
const NMI_STATUS: u8 = 1 << 5;

/// Where Linux tells the BIOS that a reset is warm. `reboot=panic_warm` makes only a panic's so.
const RESET_FLAG: GuestAddress = GuestAddress(0x472);
const WARM_RESET: u16 = 0x1234;

/// As on a PC, where there is no device reads give all ones and writes do nothing.
pub struct Bus {
    pub console: Arc<Console>,
    virtio: Vec<Arc<virtio::Transport>>,
    memory: GuestMemoryMmap,
}

impl Bus {
    pub fn new(vm: &VmFd, memory: &GuestMemoryMmap, output: Box<dyn Write + Send>) -> Result<Self> {
        Ok(Self {
            console: Arc::new(Console::new(interrupt(vm, layout::SERIAL_IRQ)?, output)?),
            virtio: Vec::new(),
            memory: memory.clone(),
        })
    }

    /// Gives `device` the next slot, and a thread of that name.
    pub fn add_virtio(
        &mut self,
        vm: &VmFd,
        name: &str,
        device: impl virtio::Device + 'static,
        threads: &mut Threads,
    ) -> Result<()> {
        let slot = self.virtio_slots().pop();
        let slot = slot.map_or(virtio::Slot::FIRST, virtio::Slot::next);
        let (interrupt, memory) = (interrupt(vm, slot.irq)?, self.memory.clone());
        let transport = Arc::new(virtio::Transport::new(slot, device, memory, interrupt)?);
        transport.register_notifications(vm)?;
        self.virtio.push(Arc::clone(&transport));
        threads.spawn(name.into(), move |lifecycle| transport.serve(lifecycle))
    }

    pub fn virtio_slots(&self) -> Vec<virtio::Slot> {
        self.virtio.iter().map(|device| device.slot).collect()
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match (port, serial_register(port)) {
            (_, Some(register)) => data.fill_with(|| self.console.read(register)),
            // Ready for a command, and not asleep.
            (layout::RESET_PORT | layout::SLEEP_PORT, _) => data.fill(0),
            (layout::NMI_STATUS_PORT, _) => data.fill(NMI_STATUS),
            _ => data.fill(0xff),
        }
    }

    /// Returns how the machine ends, if the write ends it.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Result<Option<Exit>> {
        if let Some(register) = serial_register(port) {
            for &byte in data {
                self.console.write(register, byte)?;
            }
        }
        Ok(match (port, data) {
            (layout::SLEEP_PORT, [POWER_OFF_COMMAND]) => Some(Exit::PowerOff),
            (layout::RESET_PORT, [layout::RESET_COMMAND]) => {
                Some(match self.memory.read_obj(RESET_FLAG) {
                    Ok(WARM_RESET) => Exit::Panic,
                    _ => Exit::Reboot,
                })
            }
            _ => None,
        })
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.virtio_at(address) {
            device.write(offset, data);
        }
    }

    fn virtio_at(&self, address: u64) -> Option<(&virtio::Transport, u32)> {
        let offset = (u32::try_from(address).ok()?).checked_sub(layout::VIRTIO_START)?;
        let device = self.virtio.get((offset / layout::VIRTIO_SIZE) as usize)?;
        Some((device, offset % layout::VIRTIO_SIZE))
    }
}

fn serial_register(port: u16) -> Option<u8> {
    let offset = u8::try_from(port.checked_sub(layout::SERIAL_PORT)?).ok()?;
    (offset < layout::SERIAL_PORTS).then_some(offset)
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
