//! A device's interrupt, and the two registers that a driver touches for each one.

use std::sync::atomic::{AtomicU32, Ordering};

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use vmm_sys_util::eventfd::EventFd;

use crate::devices::event;
use crate::devices::virtio::core::Interrupt;
use crate::error::Result;

/// An acknowledgement is an ioeventfd, which saves an exit to user space for each interrupt but
/// loses the value written. It is taken to cover the reasons that the driver last read.
pub struct MmioInterrupt {
    line: EventFd,
    pub acknowledgement: EventFd,
    unread: AtomicU32,
    unacknowledged: AtomicU32,
    /// Reasons that every read of the status gives.
    assumed: u32,
}

impl MmioInterrupt {
    pub fn new(line: EventFd) -> Result<Self> {
        Ok(Self {
            line,
            acknowledgement: event::new()?,
            unread: AtomicU32::new(0),
            unacknowledged: AtomicU32::new(0),
            assumed: 0,
        })
    }

    /// A backend raises the interrupt without telling us, so the driver must always look.
    pub fn assume_used_buffers(&mut self) {
        self.assumed = VIRTIO_MMIO_INT_VRING;
    }

    pub fn raise(&self, reason: u32) {
        self.unread.fetch_or(reason, Ordering::SeqCst);
        _ = self.line.write(1);
    }

    pub fn status(&self) -> u32 {
        if self.acknowledgement.read().is_ok() {
            self.unacknowledged.store(0, Ordering::SeqCst);
        }
        let new = self.unread.swap(0, Ordering::SeqCst);
        self.unacknowledged.fetch_or(new, Ordering::SeqCst) | new | self.assumed
    }

    /// The reasons that the driver has yet to read.
    pub fn unread(&self) -> u32 {
        self.unread.load(Ordering::SeqCst)
    }
}

impl Interrupt for MmioInterrupt {
    fn signal_used_buffers(&self) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    fn signal_config_change(&self) {
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }

    fn reset(&self) {
        self.unread.store(0, Ordering::SeqCst);
        self.unacknowledged.store(0, Ordering::SeqCst);
    }
}
