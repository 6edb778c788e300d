//! The socket device (virtio 1.2, section 5.10), for streams in both directions.

mod connection;
#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
mod muxer;
mod packet;
mod statistics;
mod unix;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use ciborium::Value;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::ByteValued;

use super::chain::Chain;
use super::{Attacher, Device, DriverFault, Next};
use crate::config::{Machine, Vsock};
use crate::error::Result;
use crate::memory::GuestRam;
use crate::sandbox::Role;
use muxer::Muxer;
use packet::Header;
pub use statistics::VsockStatistics;

const MAX_PACKET_DATA: usize = 64 << 10;
/// The most packets in one turn, each way.
const BATCH: usize = 64;

pub const NAME: &str = "vsock";

/// A guest with the agent has the device even if it has no socket on the host.
pub fn attach(machine: &Machine, attacher: &mut Attacher<'_>) -> Result<()> {
    let role = match &machine.vsock {
        Some(_) => Role::Vsock,
        None if machine.has_agent => Role::Agent,
        None => return Ok(()),
    };
    let vsock = VsockDevice::new(machine.vsock.as_ref(), machine.has_agent)?;
    attacher.add(NAME, NAME, role, vsock).map(drop)
}

pub struct VsockDevice {
    guest_cid: u64,
    muxer: Muxer,
    chain: Chain,
    buffer: Vec<u8>,
}

impl VsockDevice {
    /// Without `settings` only calls to the agent are possible.
    pub fn new(settings: Option<&Vsock>, has_agent: bool) -> Result<Self> {
        Ok(Self {
            guest_cid: settings
                .map_or(Vsock::FIRST_GUEST_CID, |it| it.guest_cid)
                .into(),
            muxer: Muxer::new(settings.map(|it| it.uds_path.as_path()), has_agent)?,
            chain: Chain::default(),
            buffer: vec![0; MAX_PACKET_DATA],
        })
    }

    /// Joins `socket` to the agent, once that listens. It is closed if there is no room for it.
    pub fn connect_to_agent(&mut self, socket: OwnedFd) {
        self.muxer.connect_to_agent(socket);
    }

    pub fn statistics(&self) -> VsockStatistics {
        self.muxer.statistics
    }

    fn take_packets(&mut self, queue: &mut Queue, memory: &GuestRam) -> Result<Next, DriverFault> {
        for _ in 0..BATCH {
            let Some(mut buffers) = self.chain.pop(queue, memory)? else {
                return Ok(Next::Idle);
            };
            let mut header = Header::default();
            buffers.readable.read(header.as_mut_slice())?;
            if (header.src_cid, header.dst_cid) == (self.guest_cid, packet::HOST_CID) {
                let data = self
                    .buffer
                    .get_mut(..header.len as usize)
                    .and_then(|data| buffers.readable.read(data).ok().and(Some(&*data)));
                self.muxer.take_packet(&header, data);
            }
            queue.add_used(memory, buffers.head, 0)?;
        }
        Ok(Next::Now)
    }

    fn give_packets(&mut self, queue: &mut Queue, memory: &GuestRam) -> Result<Next, DriverFault> {
        for _ in 0..BATCH {
            if !self.muxer.may_have_packets() {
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
            let Some(mut header) = self.muxer.next_packet(buffer) else {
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
        Some(self.muxer.events())
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestRam,
        host_ready: bool,
    ) -> Result<Next, DriverFault> {
        let [to_guest, from_guest, _events] = queues else {
            return Err(DriverFault);
        };
        let host_has_more = self.muxer.poll_host(host_ready);
        let next = self.take_packets(from_guest, memory)?;
        let next = next.min(self.give_packets(to_guest, memory)?);
        Ok(if host_has_more { Next::Now } else { next })
    }

    fn reset(&mut self) {
        self.muxer.hang_up();
    }

    fn save(&self) -> io::Result<Option<Value>> {
        let state = Value::serialized(&self.muxer.save());
        state.map(Some).map_err(io::Error::other)
    }

    fn restore(&mut self, state: &Value) -> Result<(), DriverFault> {
        self.muxer
            .restore(&state.deserialized().or(Err(DriverFault))?);
        Ok(())
    }

    fn close(&mut self) {
        self.muxer.close();
    }
}

#[cfg(test)]
mod tests;
