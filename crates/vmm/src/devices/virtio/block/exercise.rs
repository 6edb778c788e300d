//! What must hold of the block device whatever its driver does, for tests and fuzzers.

#![allow(clippy::cast_possible_truncation, clippy::unwrap_used)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

use super::disk::SECTOR;
use super::*;
use crate::devices::virtio::driver::{BUFFERS, Driver, Script};

pub(super) const SECTORS: u64 = 64;
pub(super) const FLUSH: u64 = 1 << VIRTIO_BLK_F_FLUSH;
const UNANSWERED: u8 = 0xff;

pub(super) struct Rig {
    pub driver: Driver<Block>,
    pub file: File,
}

/// A file in which each sector is full of its number.
pub(super) fn image(sectors: u64) -> (File, Drive) {
    let file = File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
    let bytes = (0..sectors).flat_map(|sector| [sector as u8; SECTOR as usize]);
    file.write_all_at(&Vec::from_iter(bytes), 0).unwrap();
    let drive = Drive::new("serial", format!("/proc/self/fd/{}", file.as_raw_fd()));
    (file, drive)
}

pub(super) fn header(kind: u32, sector: u64) -> Vec<u8> {
    [kind.into(), sector].map(u64::to_le_bytes).concat()
}

impl Rig {
    pub fn new(features: u64, configure: impl FnOnce(&mut Drive)) -> Self {
        let (file, mut drive) = image(SECTORS);
        configure(&mut drive);
        let block = Block::new(&drive, Disk::open(&drive.path, drive.read_only).unwrap());
        let driver = Driver::start(block, features);
        Self { driver, file }
    }

    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.file.metadata().unwrap().len() as usize];
        self.file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    /// Offers `sent`, and then room for `room` bytes and the status, each cut up as `script` says.
    /// Returns where the status goes.
    pub fn offer(&mut self, sent: &[u8], room: usize, script: &mut Script<'_>) -> u64 {
        let reply = BUFFERS + sent.len() as u64;
        self.driver
            .put(BUFFERS, &[sent, &vec![UNANSWERED; room + 1]].concat());
        let mut chain = script.cut(BUFFERS, sent.len(), false);
        chain.extend(script.cut(reply, room + 1, true));
        self.driver.offer(0, &chain);
        reply + room as u64
    }

    /// Returns the status, and the data.
    pub fn ask(&mut self, sent: &[u8], room: usize, script: &mut Script<'_>) -> (u32, Vec<u8>) {
        let status = self.offer(sent, room, script);
        assert_eq!(self.driver.settle(), Next::Idle);
        let used = self.driver.used(0);
        assert_eq!(used.len(), 1);
        let data = self
            .driver
            .bytes(status - room as u64, used[0].1 as usize - 1);
        (self.driver.bytes(status, 1)[0].into(), data)
    }
}

/// Reads `input` as a series of requests and abuses. Each request is answered as a model of the
/// disk would, however it is cut up and whatever came before a reset. The file never changes its
/// size, nor a read-only one its contents.
///
/// # Panics
///
/// If any of that fails.
pub fn exercise(input: &[u8]) {
    let mut script = Script(input);
    let read_only = script.below(4) == 0;
    let features = script.below(2) * FLUSH + (script.below(2) << VIRTIO_RING_F_EVENT_IDX);
    let mut rig = Rig::new(features, |drive| drive.read_only = read_only);
    let mut model = rig.contents();
    while !script.is_over() {
        if script.below(4) == 0 {
            for _ in 0..script.below(8) {
                rig.driver.abuse(&mut script);
                rig.driver.settle();
            }
            rig.driver.restart();
            // An abuse may happen to be a sound write.
            let contents = rig.contents();
            assert!(contents.len() == model.len() && (!read_only || contents == model));
            model = contents;
        }
        let sector = match script.below(4) {
            0 => script.number(),
            _ => script.below(SECTORS + 2),
        };
        let length = match script.below(4) {
            0 => script.below(5000),
            _ => script.below(9) * SECTOR,
        } as usize;
        let start = u128::from(sector) * u128::from(SECTOR);
        let fits = length.is_multiple_of(512) && start + length as u128 <= model.len() as u128;
        let range = fits.then(|| start as usize..start as usize + length);
        let (answer, expected) = if script.below(2) == 0 {
            let answer = rig.ask(&header(VIRTIO_BLK_T_IN, sector), length, &mut script);
            (answer, range.map(|range| model[range].to_vec()))
        } else {
            let first = script.below(256) as usize;
            let data = Vec::from_iter((first..first + length).map(|index| (index % 251) as u8));
            let sent = [&header(VIRTIO_BLK_T_OUT, sector)[..], &data].concat();
            let written = range
                .filter(|_| !read_only)
                .map(|to| model[to].copy_from_slice(&data));
            (rig.ask(&sent, 0, &mut script), written.map(|()| Vec::new()))
        };
        let failure = (VIRTIO_BLK_S_IOERR, Vec::new());
        assert_eq!(
            answer,
            expected.map_or(failure, |data| (VIRTIO_BLK_S_OK, data))
        );
        assert!(rig.contents() == model);
    }
}
