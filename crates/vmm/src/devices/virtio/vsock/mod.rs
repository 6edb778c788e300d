//! The socket device (virtio 1.2, section 5.10), for streams that the guest opens.

mod connection;
mod packet;

use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::GuestMemoryMmap;

use super::{Device, DriverFault, Next};
use connection::{Closed, Connection};
use packet::{Header, Ports};

const MAX_PACKET_DATA: usize = 64 << 10;
/// A guest that provokes more resets than this, and does not collect them, loses the rest.
const MAX_PENDING_RESETS: usize = 256;

pub struct Vsock {
    /// By the host's port. Each takes one connection, so a guest cannot pile them up.
    listeners: BTreeMap<u32, UnixStream>,
    connections: BTreeMap<Ports, Connection>,
    resets: VecDeque<Header>,
    sockets: OwnedFd,
    buffer: Vec<u8>,
}

impl Vsock {
    pub fn new(listeners: impl Into<BTreeMap<u32, UnixStream>>) -> std::io::Result<Self> {
        let (listeners, sockets) = (listeners.into(), epoll::create(CreateFlags::CLOEXEC)?);
        for socket in listeners.values() {
            let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(&sockets, socket, EventData::new_u64(0), flags)?;
        }
        Ok(Self {
            listeners,
            connections: BTreeMap::new(),
            resets: VecDeque::new(),
            sockets,
            buffer: vec![0; MAX_PACKET_DATA],
        })
    }

    fn take_packets(
        &mut self,
        queue: &mut Queue,
        memory: &GuestMemoryMmap,
    ) -> Result<(), DriverFault> {
        let chains: Vec<_> = queue.iter(memory)?.collect();
        for chain in chains {
            let head = chain.head_index();
            let mut reader = chain.reader(memory)?;
            self.take_packet(&reader.read_obj()?, reader);
            queue.add_used(memory, head, 0)?;
        }
        Ok(())
    }

    fn take_packet(&mut self, header: &Header, data: impl Read) {
        if (header.src_cid, header.dst_cid) != (packet::GUEST_CID, packet::HOST_CID) {
            return;
        }
        let ports = Ports {
            host: header.dst_port,
            guest: header.src_port,
        };
        let result = if header.kind != packet::STREAM {
            Err(Closed)
        } else if let Some(connection) = self.connections.get_mut(&ports) {
            connection.receive(header, data)
        } else if header.op == packet::REQUEST
            && let Some(socket) = self.listeners.remove(&ports.host)
        {
            let connection = Connection::accept(ports, socket.into(), header);
            self.connections.insert(ports, connection);
            Ok(())
        } else {
            Err(Closed)
        };
        if result.is_err() {
            self.connections.remove(&ports);
            if header.op != packet::RESET {
                owe_reset(&mut self.resets, ports);
            }
        }
    }

    fn give_packets(
        &mut self,
        queue: &mut Queue,
        memory: &GuestMemoryMmap,
    ) -> Result<(), DriverFault> {
        for _ in 0..queue.size() {
            let chain = queue.iter(memory)?.next();
            let Some(chain) = chain else { break };
            let head = chain.head_index();
            let mut writer = chain.writer(memory)?;
            // A buffer without room for data would stay at the head of the queue for ever.
            let room @ 1.. = writer.available_bytes().saturating_sub(size_of::<Header>()) else {
                return Err(DriverFault);
            };
            let buffer = &mut self.buffer[..room.min(MAX_PACKET_DATA)];
            let Some(header) = self.resets.pop_front().or_else(|| {
                (self.connections.values_mut())
                    .find_map(|connection| connection.next_packet(buffer))
            }) else {
                queue.go_to_previous_position();
                break;
            };
            writer.write_obj(header)?;
            writer.write_all(&buffer[..header.len as usize])?;
            let written = u32::try_from(writer.bytes_written()).map_err(|_| DriverFault)?;
            queue.add_used(memory, head, written)?;
        }
        Ok(())
    }
}

fn owe_reset(resets: &mut VecDeque<Header>, ports: Ports) {
    if resets.len() < MAX_PENDING_RESETS {
        resets.push_back(ports.to_guest(packet::RESET));
    }
}

impl Device for Vsock {
    fn id(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn queue_count(&self) -> usize {
        3
    }

    fn config_space(&self) -> Vec<u8> {
        packet::GUEST_CID.to_le_bytes().into()
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestMemoryMmap,
        _host_ready: bool,
    ) -> Result<Next, DriverFault> {
        let [to_guest, from_guest, _events] = queues else {
            return Err(DriverFault);
        };
        self.take_packets(from_guest, memory)?;
        self.connections.retain(|&ports, connection| {
            (connection.forward())
                .inspect_err(|Closed| owe_reset(&mut self.resets, ports))
                .is_ok()
        });
        let before = to_guest.next_used();
        self.give_packets(to_guest, memory)?;
        Ok(if to_guest.next_used() == before {
            Next::Idle
        } else {
            Next::Now
        })
    }

    fn host_side(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.as_fd())
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.resets.clear();
    }

    fn close(&mut self) {
        self.reset();
        self.listeners.clear();
    }
}

#[cfg(test)]
mod tests;
