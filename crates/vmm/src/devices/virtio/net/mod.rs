//! The network device (virtio 1.2, section 5.1). Frames go straight between the guest's memory and
//! a tap, which takes the same header and so does the checksums and the segmenting.

#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
mod frame;
mod receive;
mod statistics;
mod tap;
mod transmit;

use std::os::fd::{AsFd, BorrowedFd};

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::Queue;

pub use statistics::{InterfaceStatistics, Traffic};
pub use tap::Tap;

use super::{Attacher, Device, DriverFault, Next};
use crate::config::{Interface, MacAddress, Machine, RateLimit};
use crate::error::Result;
use crate::memory::GuestRam;
use crate::sandbox::Role;
use receive::Receiver;
use transmit::Transmitter;

const FEATURES: u64 = 1 << VIRTIO_RING_F_EVENT_IDX
    | 1 << VIRTIO_NET_F_MRG_RXBUF
    | 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_HOST_UFO
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_UFO;

/// The name of the interface with this ID.
pub fn name(id: &str) -> String {
    format!("interface:{id}")
}

pub fn attach(machine: &Machine, attacher: &mut Attacher<'_>) -> Result<()> {
    for (index, interface) in machine.interfaces.iter().enumerate() {
        let net = Net::new(interface, Tap::open(&interface.tap)?);
        attacher.add(&name(&interface.id), &format!("net{index}"), Role::Net, net)?;
    }
    Ok(())
}

pub struct Net {
    /// `None` once the machine has ended, so that another can have it.
    tap: Option<Tap>,
    mac: Option<MacAddress>,
    mtu: Option<u16>,
    receiver: Receiver,
    transmitter: Transmitter,
}

impl Net {
    pub fn new(interface: &Interface, tap: Tap) -> Self {
        Self {
            tap: Some(tap),
            mac: interface.mac,
            mtu: interface.mtu,
            receiver: Receiver::new(interface.receive_limit),
            transmitter: Transmitter::new(interface.transmit_limit),
        }
    }

    pub fn statistics(&self) -> InterfaceStatistics {
        InterfaceStatistics {
            received: self.receiver.traffic,
            transmitted: self.transmitter.traffic,
        }
    }

    pub fn update_limits(&mut self, receive: RateLimit, transmit: RateLimit) {
        self.receiver.limiter.update(receive);
        self.transmitter.limiter.update(transmit);
    }
}

impl Device for Net {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn queue_count(&self) -> usize {
        2
    }

    fn features(&self) -> u64 {
        FEATURES
            | u64::from(self.mac.is_some()) << VIRTIO_NET_F_MAC
            | u64::from(self.mtu.is_some()) << VIRTIO_NET_F_MTU
    }

    fn config_space(&self) -> Vec<u8> {
        let mac = self.mac.map_or([0; 6], Into::into);
        let unused = [0; 4];
        [&mac[..], &unused, &self.mtu.unwrap_or(0).to_le_bytes()].concat()
    }

    fn activate(&mut self, features: u64) -> Result<(), DriverFault> {
        self.receiver.activate(features, self.mtu);
        // It fails only for a tap that has been deleted, which is a dead link like any other.
        if self
            .tap
            .as_ref()
            .is_some_and(|tap| tap.set_offloads(features).is_err())
        {
            self.receiver.traffic.host_errors += 1;
        }
        Ok(())
    }

    fn host_side(&self) -> Option<BorrowedFd<'_>> {
        self.tap.as_ref().map(Tap::as_fd)
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestRam,
        host_ready: bool,
    ) -> Result<Next, DriverFault> {
        let ([to_guest, from_guest], Some(tap)) = (queues, &self.tap) else {
            return Err(DriverFault);
        };
        self.receiver.may_have_frames |= host_ready;
        let next = self.transmitter.process(from_guest, memory, tap)?;
        Ok(next.min(self.receiver.process(to_guest, memory, tap)?))
    }

    fn reset(&mut self) {
        self.receiver.reset();
    }

    fn close(&mut self) {
        self.tap = None;
    }
}

#[cfg(test)]
mod tests;
