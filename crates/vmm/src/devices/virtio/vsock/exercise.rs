//! Plays both the guest and the host's programs, for tests and fuzzers.

#![allow(clippy::cast_possible_truncation, clippy::unwrap_used)]

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use tallyvm_protocol::PORT;
use tempfile::TempDir;
use vm_memory::ByteValued;

use super::VsockDevice;
use super::packet::{self, Header, Ports};
use crate::config::Vsock;
use crate::devices::virtio::driver::{BUFFERS, Driver, Script};

pub(super) const CID: u32 = 77;
/// The host's port that has a listener.
pub(super) const LISTENING: u32 = 1;
pub(super) const RX: usize = 0;
pub(super) const TX: usize = 1;
pub(super) const RX_BUFFER: u64 = BUFFERS;
pub(super) const TX_BUFFER: u64 = BUFFERS + 0x1_0000;
const HEADER: u32 = size_of::<Header>() as u32;

pub(super) struct Rig {
    pub driver: Driver<VsockDevice>,
    /// A call that waits for the agent.
    pub to_agent: UnixStream,
    pub listener: UnixListener,
    pub path: PathBuf,
    has_offered: bool,
    _directory: TempDir,
}

/// A packet from the guest.
pub(super) fn header(ports: Ports, op: u16, window: u32) -> Header {
    Header {
        src_cid: CID.into(),
        dst_cid: packet::HOST_CID,
        src_port: ports.guest,
        dst_port: ports.host,
        kind: packet::STREAM,
        op,
        buf_alloc: window,
        ..Default::default()
    }
}

impl Rig {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let mut settings = Vsock::new(directory.path().join("v"));
        settings.guest_cid = CID;
        let listener = UnixListener::bind(directory.path().join(format!("v_{LISTENING}"))).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (to_agent, devices) = UnixStream::pair().unwrap();
        to_agent.set_nonblocking(true).unwrap();
        let mut device = VsockDevice::new(Some(&settings), true).unwrap();
        device.connect_to_agent(devices.into());
        Self {
            driver: Driver::start(device, 0),
            to_agent,
            listener,
            path: settings.uds_path,
            has_offered: false,
            _directory: directory,
        }
    }

    /// Connects to the device as one of the host's programs.
    pub fn call(&self, handshake: &[u8]) -> UnixStream {
        let mut socket = UnixStream::connect(&self.path).unwrap();
        socket.write_all(handshake).unwrap();
        socket.set_nonblocking(true).unwrap();
        self.driver.settle();
        socket
    }

    pub fn accept(&self) -> Option<UnixStream> {
        let (socket, _) = self.listener.accept().ok()?;
        socket.set_nonblocking(true).unwrap();
        Some(socket)
    }

    #[cfg(test)]
    pub fn send(&mut self, header: Header, data: &[u8]) {
        let len = data.len() as u32;
        self.send_as_it_is(Header { len, ..header }, data);
    }

    /// Splits the data over two descriptors, as Linux does with a large packet.
    pub fn send_as_it_is(&mut self, header: Header, data: &[u8]) {
        let packet = [header.as_slice(), data].concat();
        self.driver.put(TX_BUFFER, &packet);
        let middle = HEADER + data.len() as u32 / 2;
        let end = packet.len() as u32;
        let piece = |(start, end): (u32, u32)| (TX_BUFFER + u64::from(start), end - start, false);
        let chain = [(0, HEADER), (HEADER, middle), (middle, end)].map(piece);
        self.driver.offer(TX, &chain);
        self.driver.settle();
    }

    #[cfg(test)]
    pub fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        self.offer_buffer();
        let (_, length) = self.driver.used(RX).pop()?;
        self.has_offered = false;
        let mut packet = self.driver.bytes(RX_BUFFER, length as usize);
        let data = packet.split_off(HEADER as usize);
        let header = *Header::from_slice(&packet).unwrap();
        assert_eq!((header.src_cid, header.dst_cid), (2, CID.into()));
        assert_eq!(header.len as usize, data.len());
        Some((header, data))
    }

    fn offer_buffer(&mut self) {
        if !std::mem::replace(&mut self.has_offered, true) {
            self.driver.offer(RX, &[(RX_BUFFER, 4096, true)]);
        }
        self.driver.settle();
    }
}

/// Whatever either side does, the device comes to rest within its bounds.
pub fn exercise(input: &[u8]) {
    let mut rig = Rig::new();
    let mut script = Script(input);
    let mut sockets = vec![rig.to_agent.try_clone().unwrap()];
    // Few enough that the calls which a stopped device leaves waiting fit in its queue.
    let mut calls = 0..50;
    while !script.is_over() {
        let index = script.below(sockets.len() as u64) as usize;
        match script.below(16) {
            0 => rig.driver.abuse(&mut script),
            1 if calls.next().is_some() => {
                let handshake = match script.below(4) {
                    0 => Vec::from_iter((0..script.below(40)).map(|_| script.below(255) as u8)),
                    port => format!("CONNECT {port}\n").into(),
                };
                sockets.push(rig.call(&handshake));
            }
            2 if sockets.len() < 100 => sockets.extend(rig.accept()),
            3 => _ = sockets[index].write(&vec![b'\n'; script.number() as usize % 9000]),
            4 => _ = sockets[index].read(&mut vec![0; script.number() as usize % 90_000]),
            5 => {
                let ways = [Shutdown::Read, Shutdown::Write, Shutdown::Both];
                _ = sockets[index].shutdown(ways[script.below(3) as usize]);
            }
            6..=8 => {
                rig.has_offered = false;
                rig.offer_buffer();
            }
            _ => send_any_packet(&mut rig, &mut script),
        }
        rig.driver.settle();
        rig.driver
            .core
            .inspect(|device| device.muxer.assert_bounds());
    }
}

fn send_any_packet(rig: &mut Rig, script: &mut Script<'_>) {
    let ports = Ports {
        host: [PORT, LISTENING, 1 << 30, (1 << 30) + 1][script.below(4) as usize],
        guest: [1, 1, PORT, u32::MAX][script.below(4) as usize],
    };
    let op = [0, 1, 1, 1, 2, 2, 3, 4, 5, 5, 5, 5, 6, 7][script.below(14) as usize];
    let mut header = header(ports, op, script.number() as u32);
    (header.fwd_cnt, header.flags) = (script.number() as u32, script.number() as u32);
    let data = vec![0; script.number() as usize % 70_000];
    header.len = data.len() as u32;
    if script.below(8) == 7 {
        header.as_mut_slice()[script.below(HEADER.into()) as usize] = script.number() as u8;
    }
    // Enough, now and then, to fill the host's socket and the window behind it.
    for _ in 0..[1, 1, 1, 12][script.below(4) as usize] {
        rig.send_as_it_is(header, &data);
    }
}
