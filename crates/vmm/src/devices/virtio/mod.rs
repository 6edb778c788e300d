//! Virtio 1.2 devices, over the MMIO transport.

mod mmio;
mod vsock;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::PollFlags;
use virtio_queue::Queue;
use vm_memory::GuestMemoryMmap;

pub use mmio::Transport;
pub use vsock::Vsock;

use crate::x86::layout;

/// Where the guest finds a device.
#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u32,
    pub irq: u32,
}

impl Slot {
    pub const FIRST: Self = Self {
        address: layout::VIRTIO_START,
        irq: layout::FIRST_VIRTIO_IRQ,
    };

    pub fn next(self) -> Self {
        Self {
            address: self.address + layout::VIRTIO_SIZE,
            irq: self.irq + 1,
        }
    }
}

/// The driver has broken the rules of a queue. The device stops until it is reset.
#[derive(Debug)]
pub struct DriverFault;

impl From<virtio_queue::Error> for DriverFault {
    fn from(_: virtio_queue::Error) -> Self {
        Self
    }
}

impl From<std::io::Error> for DriverFault {
    fn from(_: std::io::Error) -> Self {
        Self
    }
}

/// A device, without its transport. No method may block.
pub trait Device: Send {
    /// The device type, by the specification's numbers.
    fn id(&self) -> u32;

    fn queue_count(&self) -> usize;

    fn config_space(&self) -> Vec<u8>;

    /// Does a bounded amount of the work that is ready, in the queues or on the host's side.
    /// The transport interrupts the guest if buffers were used, and calls again.
    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestMemoryMmap,
    ) -> Result<(), DriverFault>;

    /// The host's descriptors whose readiness would give `process` more to do.
    fn waits_for(&self) -> Vec<(Arc<OwnedFd>, PollFlags)>;

    /// Forgets all that the driver has set up.
    fn reset(&mut self);

    /// The machine has ended: lets go of the host's side, so that its peers see the end too.
    fn close(&mut self);
}
