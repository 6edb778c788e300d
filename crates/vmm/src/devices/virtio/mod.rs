//! Virtio 1.2 devices, over the MMIO transport.

pub mod balloon;
pub mod block;
mod chain;
#[cfg(any(test, feature = "fuzzing"))]
mod driver;
pub mod entropy;
mod interrupt;
mod limiter;
mod mmio;
pub mod net;
mod registers;
mod used;
pub mod vsock;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use virtio_queue::Queue;

pub use balloon::{BalloonDevice, BalloonStatistics};
pub use block::{Block, Disk, DriveStatistics};
pub use entropy::{EntropyDevice, EntropyStatistics};
pub use mmio::{Transport, TransportState};
pub use net::{InterfaceStatistics, Net, Tap, Traffic};
pub use vsock::{VsockDevice, VsockState, VsockStatistics};

use crate::x86::memory::GuestMemoryMmap;
use crate::x86::{Chipset, layout};

/// The most entries in a queue, and so the most descriptors in a chain.
const QUEUE_SIZE: u16 = 256;

/// Where the guest finds a device.
#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u32,
    pub irq: u32,
}

impl Slot {
    /// A machine's slots, in their order.
    pub fn all(chipset: Chipset) -> impl Iterator<Item = Self> {
        (0..).map(move |index| Self::new(index, chipset))
    }

    pub fn new(index: u32, chipset: Chipset) -> Self {
        Self {
            address: layout::VIRTIO_START + index * layout::VIRTIO_SIZE,
            irq: chipset.virtio_irq(index),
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

impl From<vm_memory::GuestMemoryError> for DriverFault {
    fn from(_: vm_memory::GuestMemoryError) -> Self {
        Self
    }
}

impl From<std::io::Error> for DriverFault {
    fn from(_: std::io::Error) -> Self {
        Self
    }
}

/// When a device has more to do, even if neither the guest nor the host's side stirs.
/// Of two, the smaller is the sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    Now,
    At(Instant),
    Idle,
}

/// A device, without its transport. Only `process` and `close` may block, and only on the host's disk.
///
/// It returns each queue's buffers in the order in which it took them. So in a clone of a snapshot
/// a new device can take those that were held once more, and has no state of its own to restore.
pub trait Device: Send {
    /// The device type, by the specification's numbers.
    fn id(&self) -> u32;

    fn queue_count(&self) -> usize;

    /// What it offers beside `VIRTIO_F_VERSION_1`. A device that offers `VIRTIO_RING_F_EVENT_IDX`
    /// must take its buffers with [`chain::Chain::pop`].
    fn features(&self) -> u64 {
        0
    }

    fn config_space(&self) -> Vec<u8>;

    fn write_config(&mut self, _offset: usize, _data: &[u8]) {}

    /// The driver is ready, and has accepted these features.
    fn activate(&mut self, _features: u64) -> Result<(), DriverFault> {
        Ok(())
    }

    /// A descriptor that becomes readable when the host has work for the device. It must not
    /// change, and is watched for edges: the device has to remember what it leaves unread.
    fn host_side(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Does a bounded amount of the work that is ready. `host_ready` says that the host's side
    /// has stirred since the last call. The transport tells the guest of the buffers used.
    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestMemoryMmap,
        host_ready: bool,
    ) -> Result<Next, DriverFault>;

    /// Forgets all that the driver has set up.
    fn reset(&mut self);

    /// The machine has ended: lets go of the host's side, so that its peers see the end too.
    fn close(&mut self) {}
}

/// `text`, cut or filled up with zeros.
fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

const fn has_feature(features: u64, bit: u32) -> bool {
    features & 1 << bit != 0
}

#[cfg(test)]
mod tests;
