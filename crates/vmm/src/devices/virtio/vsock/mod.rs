//! The socket device (virtio 1.2, section 5.10), for streams in both directions.

mod connection;
#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
mod packet;
mod switchboard;
mod unix;

use std::os::fd::{BorrowedFd, OwnedFd};

use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::ByteValued;

use super::chain::Chain;
use super::{Device, DriverFault, Next};
use crate::Vsock;
use crate::error::Result;
use crate::x86::memory::GuestMemoryMmap;
use packet::Header;
use switchboard::Switchboard;
pub use switchboard::VsockState;

const MAX_PACKET_DATA: usize = 64 << 10;
/// The most packets in one turn, each way.
const BATCH: usize = 64;

/// What has passed through the socket device, the agent's connection included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VsockStatistics {
    /// Connections begun, by either side.
    pub connections_opened: u64,
    /// Those of them that are over.
    pub connections_closed: u64,
    /// Packets to the guest.
    pub packets_to_guest: u64,
    /// The data in them.
    pub bytes_to_guest: u64,
    /// Packets from the guest.
    pub packets_from_guest: u64,
    /// The data in them.
    pub bytes_from_guest: u64,
}

pub struct VsockDevice {
    guest_cid: u64,
    switchboard: Switchboard,
    chain: Chain,
    buffer: Vec<u8>,
}

impl VsockDevice {
    /// Without `settings` only calls to the agent are possible.
    pub fn new(settings: Option<&Vsock>, has_agent: bool) -> Result<Self> {
        Ok(Self {
            guest_cid: (settings.map_or(Vsock::FIRST_GUEST_CID, |it| it.guest_cid)).into(),
            switchboard: Switchboard::new(settings.map(|it| it.uds_path.as_path()), has_agent)?,
            chain: Chain::default(),
            buffer: vec![0; MAX_PACKET_DATA],
        })
    }

    /// Joins `socket` to the agent, once that listens. It is closed if there is no room for it.
    pub fn call_agent(&mut self, socket: OwnedFd) {
        self.switchboard.call_agent(socket);
    }

    pub fn save(&self) -> VsockState {
        self.switchboard.save()
    }

    pub fn restore(&mut self, state: &VsockState) {
        self.switchboard.restore(state);
    }

    pub fn statistics(&self) -> VsockStatistics {
        self.switchboard.statistics
    }

    fn take_packets(
        &mut self,
        queue: &mut Queue,
        memory: &GuestMemoryMmap,
    ) -> Result<Next, DriverFault> {
        for _ in 0..BATCH {
            let Some(mut buffers) = self.chain.pop(queue, memory)? else {
                return Ok(Next::Idle);
            };
            let mut header = Header::default();
            buffers.readable.read(header.as_mut_slice())?;
            if (header.src_cid, header.dst_cid) == (self.guest_cid, packet::HOST_CID) {
                let data = (self.buffer.get_mut(..header.len as usize))
                    .and_then(|data| buffers.readable.read(data).ok().and(Some(&*data)));
                self.switchboard.take_packet(&header, data);
            }
            queue.add_used(memory, buffers.head, 0)?;
        }
        Ok(Next::Now)
    }

    fn give_packets(
        &mut self,
        queue: &mut Queue,
        memory: &GuestMemoryMmap,
    ) -> Result<Next, DriverFault> {
        for _ in 0..BATCH {
            if !self.switchboard.may_have_packets() {
                return Ok(Next::Idle);
            }
            let Some(mut buffers) = self.chain.pop(queue, memory)? else {
                return Ok(Next::Idle);
            };
            // A buffer without room for data would stay at the head of the queue for ever.
            let room @ 1.. = buffers.writable.len().saturating_sub(size_of::<Header>()) else {
                return Err(DriverFault);
            };
            let buffer = &mut self.buffer[..room.min(MAX_PACKET_DATA)];
            let Some(mut header) = self.switchboard.next_packet(buffer) else {
                queue.go_to_previous_position();
                return Ok(Next::Idle);
            };
            header.dst_cid = self.guest_cid;
            let data = &buffer[..header.len as usize];
            buffers.writable.write(header.as_slice())?;
            buffers.writable.write(data)?;
            let written = u32::try_from(size_of::<Header>() + data.len()).or(Err(DriverFault))?;
            queue.add_used(memory, buffers.head, written)?;
        }
        Ok(Next::Now)
    }
}

impl Device for VsockDevice {
    fn id(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn queue_count(&self) -> usize {
        3
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_RING_F_EVENT_IDX
    }

    fn config_space(&self) -> Vec<u8> {
        self.guest_cid.to_le_bytes().into()
    }

    fn host_side(&self) -> Option<BorrowedFd<'_>> {
        Some(self.switchboard.events())
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestMemoryMmap,
        host_ready: bool,
    ) -> Result<Next, DriverFault> {
        let [to_guest, from_guest, _events] = queues else {
            return Err(DriverFault);
        };
        let host_has_more = self.switchboard.attend_to_host(host_ready);
        let next = self.take_packets(from_guest, memory)?;
        let next = next.min(self.give_packets(to_guest, memory)?);
        Ok(if host_has_more { Next::Now } else { next })
    }

    fn reset(&mut self) {
        self.switchboard.hang_up();
    }

    fn close(&mut self) {
        self.switchboard.close();
    }
}

#[cfg(test)]
mod tests;
