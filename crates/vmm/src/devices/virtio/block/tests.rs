#![allow(clippy::cast_possible_truncation)]

mod host_calls;

use std::time::Duration;

use virtio_bindings::virtio_mmio::*;

use super::exercise::{FLUSH, Rig, SECTORS, exercise, header, image};
use super::*;
use crate::config::{RateLimit, TokenBucket};
use crate::devices::virtio::driver::{BUFFERS, Script, for_each_seed};

const OK: u32 = VIRTIO_BLK_S_OK;
const IO_ERROR: u32 = VIRTIO_BLK_S_IOERR;

fn write(sector: u64, byte: u8) -> Vec<u8> {
    [header(VIRTIO_BLK_T_OUT, sector), vec![byte; 512]].concat()
}

impl Rig {
    fn plainly(&mut self, sent: &[u8], room: usize) -> (u32, Vec<u8>) {
        self.ask(sent, room, &mut Script(&[]))
    }

    fn statistics(&self) -> DriveStatistics {
        *self.driver.core.inspect(Block::shared).statistics()
    }
}

#[test]
fn requests_are_answered_as_by_a_model_whatever_the_driver_does() {
    for_each_seed(100, exercise);
}

#[test]
fn the_guest_is_told_what_kind_of_disk_it_has() {
    let offered = |rig: &Rig| {
        let features = rig.driver.get(VIRTIO_MMIO_DEVICE_FEATURES).into();
        [VIRTIO_BLK_F_RO, VIRTIO_BLK_F_FLUSH].map(|bit| has_feature(features, bit))
    };
    let mut rig = Rig::new(FLUSH, |_| ());
    assert_eq!(offered(&rig), [false, true]);
    let (status, serial) = rig.plainly(&header(VIRTIO_BLK_T_GET_ID, 0), 20);
    assert_eq!((status, &serial[..7]), (OK, &b"serial\0"[..]));
    let other = Rig::new(0, |drive| {
        (drive.read_only, drive.cache) = (true, Cache::Unsafe)
    });
    assert_eq!(offered(&other), [true, false]);
}

#[test]
fn a_senseless_request_fails_alone() {
    let mut rig = Rig::new(FLUSH, |_| ());
    let before = rig.contents();
    for (sent, room, status) in [
        (header(VIRTIO_BLK_T_DISCARD, 0), 0, VIRTIO_BLK_S_UNSUPP),
        (header(VIRTIO_BLK_T_IN, 0)[..15].into(), 512, IO_ERROR),
        (header(VIRTIO_BLK_T_GET_ID, 0), 19, IO_ERROR),
        (header(VIRTIO_BLK_T_OUT, 0), 512, IO_ERROR),
        (write(SECTORS, 9), 0, IO_ERROR),
        // In bytes, this wraps around to the start.
        (write(1 << 55, 9), 0, IO_ERROR),
    ] {
        assert_eq!(rig.plainly(&sent, room).0, status, "{:?}", &sent[..15]);
    }
    assert!(rig.contents() == before);
    assert_eq!(rig.statistics().invalid_requests, 6);
    assert_eq!(rig.plainly(&write(SECTORS - 1, 9), 0).0, OK);
}

#[test]
fn a_request_beyond_the_stated_size_is_refused() {
    let mut rig = Rig::new(FLUSH, |drive| {
        let file = std::fs::File::options().write(true).open(&drive.path);
        file.unwrap().set_len(1 << 30).unwrap();
    });
    rig.driver.put(BUFFERS, &header(VIRTIO_BLK_T_IN, 0));
    let mut chain = vec![(BUFFERS + 512, 512 << 10, true); 202];
    (chain[0], chain[201]) = ((BUFFERS, 16, false), (BUFFERS + 16, 1, true));
    rig.driver.offer(0, &chain);
    rig.driver.settle();
    assert_eq!(rig.driver.bytes(BUFFERS + 16, 1), [IO_ERROR as u8]);
}

#[test]
fn a_file_that_has_shrunk_is_an_io_error() {
    let mut rig = Rig::new(FLUSH, |_| ());
    rig.file.set_len(700).unwrap();
    assert_eq!(rig.plainly(&header(VIRTIO_BLK_T_IN, 0), 1024).0, IO_ERROR);
    assert_eq!(rig.statistics().host_errors, 1);
}

#[test]
fn a_new_file_is_announced_with_its_size() {
    let mut rig = Rig::new(FLUSH, |_| ());
    let read = header(VIRTIO_BLK_T_IN, 99);
    assert_eq!(rig.plainly(&read, 512).0, IO_ERROR);
    rig.driver.interrupts();
    let generation = rig.driver.get(VIRTIO_MMIO_CONFIG_GENERATION);

    let (_file, larger) = image(100);
    let disk = Disk::open(&larger.path, false).unwrap();
    assert!(replace_disk(&rig.driver.core, disk, Duration::ZERO));
    assert_eq!(rig.driver.interrupts(), VIRTIO_MMIO_INT_CONFIG);
    assert_ne!(rig.driver.get(VIRTIO_MMIO_CONFIG_GENERATION), generation);
    assert_eq!(rig.driver.get(VIRTIO_MMIO_CONFIG), 100);
    assert_eq!(rig.plainly(&read, 512), (OK, vec![99; 512]));
}

#[test]
fn requests_over_the_limit_wait_until_it_is_lifted() {
    let bytes = |size| RateLimit {
        bytes: Some(TokenBucket::new(size, Duration::from_secs(3600))),
        operations: None,
    };
    let mut rig = Rig::new(FLUSH, |drive| drive.limit = bytes(1024));
    for _ in 0..5 {
        rig.offer(&write(0, 9), 0, &mut Script(&[]));
    }
    assert!(matches!(rig.driver.settle(), Next::At(_)));
    assert_eq!(rig.driver.used(0).len(), 2);
    let shared = rig.driver.core.inspect(Block::shared);
    shared.update_limit(bytes(0));
    assert_eq!(rig.driver.settle(), Next::Idle);
    assert_eq!(rig.driver.used(0).len(), 3);
}

#[test]
fn a_flood_is_served_in_turns() {
    let mut rig = Rig::new(FLUSH, |_| ());
    for _ in 0..100 {
        rig.offer(&header(VIRTIO_BLK_T_IN, 0), 32 << 10, &mut Script(&[]));
    }
    assert_eq!(rig.driver.core.process(false), Next::Now);
    assert_eq!(rig.driver.used(0).len(), 32);
}
