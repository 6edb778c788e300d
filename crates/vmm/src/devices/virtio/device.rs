//! What each kind of virtio device implements.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use ciborium::Value;
use virtio_queue::Queue;
use vmm_sys_util::eventfd::EventFd;

use crate::memory::GuestRam;

/// The most entries in a queue, and so the most descriptors in a chain.
pub const QUEUE_SIZE: u16 = 256;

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

impl From<io::Error> for DriverFault {
    fn from(_: io::Error) -> Self {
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

/// The events by which the guest and another process reach each other, with no help of ours.
pub struct BackendEvents {
    /// The guest signals one for each queue.
    pub kicks: Vec<EventFd>,
    /// The process signals it when it has used buffers.
    pub call: EventFd,
}

/// A device, without its transport. Only `process`, `flush` and `close` may block, and only on the
/// host's disk or on a backend.
///
/// It returns each queue's buffers in the order in which it took them. So in a clone of a snapshot
/// a new device can take those that were held once more, and most need no state of their own.
pub trait Device: Send {
    /// The device type, by the specification's numbers.
    fn id(&self) -> u32;

    fn queue_count(&self) -> usize;

    /// What it offers beside `VIRTIO_F_VERSION_1`. A device that offers `VIRTIO_RING_F_EVENT_IDX`
    /// must take its buffers with [`Chain::pop`](super::chain::Chain::pop).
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

    /// The events to connect, if another process serves its queues.
    fn backend_events(&self) -> Option<&BackendEvents> {
        None
    }

    /// Does a bounded amount of the work that is ready. `host_ready` says that the host's side
    /// has stirred since the last call. The core tells the guest of the buffers used.
    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestRam,
        host_ready: bool,
    ) -> Result<Next, DriverFault>;

    /// Forgets all that the driver has set up.
    fn reset(&mut self);

    /// A snapshot is being taken: makes what the guest has written last on the host.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// What a clone needs to know of it, beside its queues and its configuration space.
    fn save(&self) -> io::Result<Option<Value>> {
        Ok(None)
    }

    /// Takes what `save` gave.
    fn restore(&mut self, _state: &Value) -> Result<(), DriverFault> {
        Ok(())
    }

    /// The machine has ended: lets go of the host's side, so that its peers see the end too.
    fn close(&mut self) {}
}

/// `text`, cut or filled up with zeros.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

pub const fn has_feature(features: u64, bit: u32) -> bool {
    features & 1 << bit != 0
}
