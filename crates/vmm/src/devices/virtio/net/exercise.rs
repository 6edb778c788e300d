//! What must hold of the network device whatever its driver does, for tests and fuzzers.

#![allow(clippy::cast_possible_truncation, clippy::unwrap_used)]

use std::collections::VecDeque;
use std::os::unix::net::UnixDatagram;

use super::frame::*;
use super::*;
use crate::devices::virtio::driver::{BUFFERS, Driver, Script};

pub(super) const RX: usize = 0;
pub(super) const TX: usize = 1;
pub(super) const MERGES: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF;
const RX_BUFFERS: u64 = BUFFERS + 0x2_0000;

/// A datagram socket stands in for the tap: it too moves whole frames, and cuts them to fit.
pub(super) struct Rig {
    pub driver: Driver<Net>,
    pub wire: UnixDatagram,
    /// The head, address and length of each buffer that the device has yet to fill.
    lent: VecDeque<(u16, u64, usize)>,
}

/// With a header that says it fills one buffer.
pub(super) fn frame(length: usize, first: usize) -> Vec<u8> {
    let byte = |index| match index {
        10 => 1,
        11 => 0,
        _ => ((first + index) % 251) as u8,
    };
    (0..length).map(byte).collect()
}

impl Rig {
    pub fn new(features: u64, configure: impl FnOnce(&mut Interface)) -> Self {
        let (wire, tap) = UnixDatagram::pair().unwrap();
        for end in [&wire, &tap] {
            end.set_nonblocking(true).unwrap();
        }
        let mut interface = Interface::new("net", "tap");
        configure(&mut interface);
        Self {
            driver: Driver::start(Net::new(&interface, Tap(tap.into())), features),
            wire,
            lent: VecDeque::new(),
        }
    }

    pub fn transmit(&mut self, frame: &[u8], script: &mut Script<'_>) {
        self.driver.put(BUFFERS, frame);
        self.driver
            .offer(TX, &script.cut(BUFFERS, frame.len(), false));
    }

    pub fn on_wire(&self) -> Vec<Vec<u8>> {
        let mut buffer = vec![0; 2 * MAX_FRAME];
        let receive = || {
            let length = self.wire.recv(&mut buffer).ok()?;
            Some(buffer[..length].to_vec())
        };
        std::iter::from_fn(receive).collect()
    }

    /// Offers a buffer for frames to the guest.
    pub fn lend(&mut self, length: usize, script: &mut Script<'_>) {
        let end = self.lent.back().map(|&(_, at, length)| at + length as u64);
        let address = end.filter(|&end| end < 0xe_0000).unwrap_or(RX_BUFFERS);
        let head = self.driver.offer(RX, &script.cut(address, length, true));
        self.lent.push_back((head, address, length));
    }

    /// Joins each frame's buffers, and puts its header back as `frame` makes it.
    pub fn received(&mut self) -> Vec<Vec<u8>> {
        let used = self.driver.used(RX);
        let mut parts = used.into_iter().map(|(head, filled)| {
            let (lent_head, address, length) = self.lent.pop_front().unwrap();
            assert!(head == lent_head && filled as usize <= length);
            self.driver.bytes(address, filled as usize)
        });
        let join = || {
            let mut frame = parts.next()?;
            for _ in 1..u16::from_le_bytes([frame[10], frame[11]]) {
                frame.extend(parts.next().unwrap());
            }
            frame[10..12].copy_from_slice(&[1, 0]);
            Some(frame)
        };
        std::iter::from_fn(join).collect()
    }
}

/// Reads `input` as a series of frames each way, and abuses. A frame of a lawful length arrives
/// once and whole, however the buffers are cut up and whatever came before a reset. Any other
/// is dropped.
///
/// # Panics
///
/// If any of that fails.
pub fn exercise(input: &[u8]) {
    let mut script = Script(input);
    let merges = script.below(2) == 1;
    let features = u64::from(merges) * MERGES + (script.below(2) << VIRTIO_RING_F_EVENT_IDX);
    let mut rig = Rig::new(features, |_| ());
    while !script.is_over() {
        let length = match script.below(8) {
            0 => MAX_FRAME - 2 + script.below(5) as usize,
            1 => script.below(40) as usize,
            _ => script.below(6000) as usize,
        };
        let frame = frame(length, script.below(251) as usize);
        let only_if = |fits: bool| Vec::from_iter(fits.then(|| frame.clone()));
        match script.below(8) {
            0 => {
                _ = rig.wire.send(&frame);
                for _ in 0..script.below(8) {
                    rig.driver.abuse(&mut script);
                    rig.driver.settle();
                }
                // An abuse may happen to be a sound frame, and the one above may be left over.
                let lawful = MIN_FRAME..=MAX_FRAME;
                assert!(
                    rig.on_wire()
                        .iter()
                        .all(|frame| lawful.contains(&frame.len()))
                );
                let discard = |net: &Net| rustix::io::read(net.host_side().unwrap(), &mut [0; 1]);
                _ = rig.driver.core.inspect(discard);
                rig.driver.restart();
                rig.lent.clear();
            }
            1..4 => {
                rig.transmit(&frame, &mut script);
                assert_eq!(rig.driver.settle(), Next::Idle);
                assert_eq!(rig.driver.used(TX).len(), 1);
                assert!(rig.on_wire() == only_if((MIN_FRAME..=MAX_FRAME).contains(&length)));
            }
            _ => {
                let lent = |rig: &Rig| rig.lent.iter().map(|lent| lent.2).sum::<usize>();
                let wanted = 1600 + script.below(6000) as usize;
                while lent(&rig) < wanted && rig.lent.len() < 50 {
                    rig.lend(HEADER + 40 + script.below(3000) as usize, &mut script);
                }
                let room = if merges { lent(&rig) } else { rig.lent[0].2 };
                rig.wire.send(&frame).unwrap();
                assert_eq!(rig.driver.settle(), Next::Idle);
                assert!(rig.received() == only_if((MIN_FRAME..=room).contains(&length)));
            }
        }
    }
}
