//! These play the guest's driver, through the transport's registers.

#![allow(clippy::cast_possible_truncation)]

use std::io::ErrorKind;

use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;
use virtio_bindings::virtio_mmio::*;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::connection::WINDOW;
use super::*;
use crate::devices::event;
use crate::devices::virtio::{Slot, Transport};

const PORT: u32 = 7;
const RX: usize = 0;
const TX: usize = 1;
const MEMORY: u64 = 1 << 20;
const RX_BUFFER: u64 = 0x1_0000;
const TX_BUFFER: u64 = 0x2_0000;
const NEXT: u16 = 1;
const WRITE: u16 = 2;

struct Driver {
    transport: Transport<Vsock>,
    memory: GuestMemoryMmap,
    host: UnixStream,
    offered: [u16; 2],
}

/// A queue's descriptors, with its available ring 0x1000 and its used ring 0x2000 further on.
fn ring(queue: usize) -> u64 {
    0x1000 + 0x3000 * queue as u64
}

fn header(op: u16, window: u32) -> Header {
    Header {
        src_cid: packet::GUEST_CID,
        dst_cid: packet::HOST_CID,
        dst_port: PORT,
        kind: packet::STREAM,
        op,
        buf_alloc: window,
        ..Default::default()
    }
}

impl Driver {
    fn connected(window: u32) -> Self {
        let memory = crate::x86::memory::allocate(MEMORY).unwrap();
        let (host, device) = UnixStream::pair().unwrap();
        host.set_nonblocking(true).unwrap();
        let vsock = Vsock::new([(PORT, device)]).unwrap();
        let mut driver = Self {
            transport: Transport::new(Slot::FIRST, vsock, memory.clone(), event().unwrap())
                .unwrap(),
            memory,
            host,
            offered: [0; 2],
        };
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        for queue in [RX, TX] {
            driver.set(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
            driver.set(VIRTIO_MMIO_QUEUE_DESC_LOW, ring(queue) as u32);
            driver.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, ring(queue) as u32 + 0x1000);
            driver.set(VIRTIO_MMIO_QUEUE_USED_LOW, ring(queue) as u32 + 0x2000);
            driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        driver.set(VIRTIO_MMIO_STATUS, 0xf);
        driver.send(header(packet::REQUEST, window), &[]);
        assert_eq!(driver.receive(), Some((packet::RESPONSE, vec![])));
        driver
    }

    fn set(&self, register: u32, value: u32) {
        self.transport.write(register, &value.to_le_bytes());
    }

    fn needs_reset(&self) -> bool {
        let mut status = [0; 4];
        self.transport.read(VIRTIO_MMIO_STATUS, &mut status);
        u32::from_le_bytes(status) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        self.memory
            .write_slice(bytes, GuestAddress(address))
            .unwrap();
    }

    /// Every chain starts at descriptor 0, which is what the zeroed available ring says.
    fn offer(&mut self, queue: usize, chain: &[Descriptor]) {
        for (index, descriptor) in (0..).zip(chain) {
            self.put(ring(queue) + 16 * index, descriptor.as_slice());
        }
        self.offered[queue] += 1;
        self.put(ring(queue) + 0x1002, &self.offered[queue].to_le_bytes());
    }

    /// Splits the data over two descriptors, as Linux does with a large packet.
    fn send(&mut self, header: Header, data: &[u8]) {
        let (size, len) = (size_of::<Header>() as u32, data.len() as u32);
        self.put(
            TX_BUFFER,
            &[Header { len, ..header }.as_slice(), data].concat(),
        );
        let at = |offset: u32| TX_BUFFER + u64::from(offset);
        let chain = [
            Descriptor::new(at(0), size, NEXT, 1),
            Descriptor::new(at(size), len / 2, NEXT, 2),
            Descriptor::new(at(size + len / 2), len - len / 2, 0, 0),
        ];
        self.offer(TX, &chain);
        self.transport.process(true);
    }

    fn receive(&mut self) -> Option<(u16, Vec<u8>)> {
        self.offer(RX, &[Descriptor::new(RX_BUFFER, 4096, WRITE, 0)]);
        if self.transport.process(true) == Next::Idle {
            self.offered[RX] -= 1;
            self.put(ring(RX) + 0x1002, &self.offered[RX].to_le_bytes());
            return None;
        }
        let header: Header = self.memory.read_obj(GuestAddress(RX_BUFFER)).unwrap();
        let mut data = vec![0; header.len as usize];
        let address = GuestAddress(RX_BUFFER + size_of::<Header>() as u64);
        self.memory.read_slice(&mut data, address).unwrap();
        Some((header.op, data))
    }

    /// What has reached the host's socket, and whether its end has.
    fn drain(&mut self) -> (Vec<u8>, bool) {
        let mut bytes = Vec::new();
        let result = self.host.read_to_end(&mut bytes);
        (
            bytes,
            !result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
        )
    }
}

#[test]
fn data_flows_both_ways_and_then_the_end_does() {
    let mut driver = Driver::connected(100);
    driver.host.write_all(b"question").unwrap();
    assert_eq!(driver.receive(), Some((packet::DATA, b"question".into())));
    driver.send(header(packet::DATA, 100), b"answer");
    assert_eq!(driver.drain(), (b"answer".into(), false));

    let flags = packet::NO_MORE_SENDS | packet::NO_MORE_RECEIVES;
    driver.send(
        Header {
            flags,
            ..header(packet::SHUTDOWN, 100)
        },
        &[],
    );
    assert_eq!(driver.drain(), (vec![], true));
    assert_eq!(driver.receive(), Some((packet::RESET, vec![])));
}

#[test]
fn the_host_sends_no_more_than_the_guests_window() {
    let mut driver = Driver::connected(4);
    driver.host.write_all(b"abcdefgh").unwrap();
    assert_eq!(driver.receive(), Some((packet::DATA, b"abcd".into())));
    assert_eq!(driver.receive(), None);
    driver.send(
        Header {
            fwd_cnt: 3,
            ..header(packet::CREDIT_UPDATE, 4)
        },
        &[],
    );
    assert_eq!(driver.receive(), Some((packet::DATA, b"efg".into())));
}

#[test]
fn a_guest_that_ignores_our_window_is_cut_off() {
    let mut driver = Driver::connected(WINDOW);
    for _ in 0..256 {
        driver.send(header(packet::DATA, WINDOW), &[0; 64 << 10]);
    }
    assert_eq!(driver.receive(), Some((packet::RESET, vec![])));
    assert!(driver.drain().1);
}

#[test]
fn a_flood_of_requests_is_refused_in_bounded_memory() {
    let mut driver = Driver::connected(WINDOW);
    for src_port in 1..2000 {
        driver.send(
            Header {
                src_port,
                ..header(packet::REQUEST, WINDOW)
            },
            &[],
        );
    }
    let replies: Vec<_> = std::iter::from_fn(|| driver.receive()).collect();
    assert_eq!(replies, vec![(packet::RESET, vec![]); MAX_PENDING_RESETS]);
    assert!(!driver.drain().1);
}

#[test]
fn a_bad_descriptor_stops_the_device_and_ends_its_connections() {
    for (queue, descriptor) in [
        (TX, Descriptor::new(MEMORY, 64, 0, 0)),
        (TX, Descriptor::new(u64::MAX, 64, 0, 0)),
        (TX, Descriptor::new(TX_BUFFER, 0, NEXT, 0)),
        (RX, Descriptor::new(RX_BUFFER, 44, WRITE, 0)),
        (RX, Descriptor::new(RX_BUFFER, 4096, 0, 0)),
    ] {
        let mut driver = Driver::connected(WINDOW);
        driver.offer(queue, &[descriptor]);
        driver.transport.process(true);
        assert!(driver.needs_reset() && driver.drain().1, "{descriptor:?}");
        driver.set(VIRTIO_MMIO_STATUS, 0);
        assert!(!driver.needs_reset());
    }
}

#[test]
fn the_device_comes_to_rest_after_anything_a_driver_does() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        // Small numbers are the meaningful ones, so every magnitude is equally likely.
        let mut number = || random.u64(..) >> random.u32(..64);
        let mut driver = Driver::connected(WINDOW);
        for _ in 0..30 {
            let queue = number() as usize % 2;
            match number() % 8 {
                0 => driver.set(number() as u32 % 0x44 * 4, number() as u32),
                1 => driver
                    .transport
                    .read(number() as u32, &mut [0; 8][..number() as usize % 9]),
                2 => driver.put(ring(queue) + number() % 3 * 0x1000, &number().to_le_bytes()),
                3 => {
                    let (flags, next) = (number() as u16 % 8, number() as u16);
                    driver.offer(
                        queue,
                        &[Descriptor::new(number(), number() as u32, flags, next)],
                    );
                }
                4 => driver.offer(RX, &[Descriptor::new(RX_BUFFER, 4096, WRITE, 0)]),
                5 => _ = driver.host.write(&[1; 5000]),
                _ => {
                    let mut header = header(number() as u16 % 9, number() as u32);
                    (header.fwd_cnt, header.flags) = (number() as u32, number() as u32);
                    driver.send(header, &vec![0; number() as usize % 9000]);
                }
            }
            assert!(
                (0..4).any(|_| driver.transport.process(true) == Next::Idle),
                "seed {seed}"
            );
        }
    }
}
