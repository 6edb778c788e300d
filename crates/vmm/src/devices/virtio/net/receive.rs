//! Frames to the guest.
//!
//! A tap tells a frame's length only by giving it away. So buffers for the longest are taken from
//! the queue beforehand, and those that a frame does not need are kept for the next.

use std::collections::VecDeque;
use std::mem::offset_of;

use rustix::io::Errno;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MRG_RXBUF, virtio_net_hdr_v1};
use virtio_queue::{Queue, QueueT};

use super::frame::{FRAMES_PER_TURN, HEADER, MAX_FRAME, MIN_FRAME};
use super::{Tap, Traffic, tap};
use crate::config::RateLimit;
use crate::devices::virtio::chain::{Chain, Piece, Span};
use crate::devices::virtio::limiter::Limiter;
use crate::devices::virtio::{DriverFault, Next, QUEUE_SIZE, has_feature, used};
use crate::memory::GuestRam;

const DEFAULT_MTU: u16 = 1500;
const VLAN_TAG: usize = 4;

pub struct Receiver {
    pub limiter: Limiter,
    pub traffic: Traffic,
    /// The tap has stirred, and has not been read dry since.
    pub may_have_frames: bool,
    buffers: RxBuffers,
    /// The length of a frame that is in `buffers`, and waits for the rate limit.
    held: Option<usize>,
}

/// Buffers that have been taken from the queue, oldest first.
#[derive(Default)]
struct RxBuffers {
    /// Whether a frame may fill several chains.
    merges: bool,
    /// The longest frame that the driver expects.
    expected: usize,
    chains: VecDeque<Taken>,
    pieces: Vec<Piece>,
    length: usize,
    /// What `pieces` point into, kept mapped.
    memory: Option<GuestRam>,
    scratch: Chain,
}

struct Taken {
    head: u16,
    length: usize,
    pieces: usize,
}

impl Receiver {
    pub fn new(limit: RateLimit) -> Self {
        Self {
            limiter: Limiter::new(limit),
            traffic: Traffic::default(),
            may_have_frames: false,
            buffers: RxBuffers::default(),
            held: None,
        }
    }

    pub fn activate(&mut self, features: u64, mtu: Option<u16>) {
        self.buffers.merges = has_feature(features, VIRTIO_NET_F_MRG_RXBUF);
        self.buffers.expected = match tap::offloads(features) & !libc::TUN_F_CSUM {
            0 => MAX_FRAME.min(MIN_FRAME + VLAN_TAG + usize::from(mtu.unwrap_or(DEFAULT_MTU))),
            _ => MAX_FRAME,
        };
    }

    pub fn reset(&mut self) {
        (self.buffers, self.held) = Default::default();
    }

    pub fn process(
        &mut self,
        queue: &mut Queue,
        memory: &GuestRam,
        tap: &Tap,
    ) -> Result<Next, DriverFault> {
        for _ in 0..FRAMES_PER_TURN {
            if self.held.is_none() {
                if !self.may_have_frames || !self.buffers.gather(queue, memory)? {
                    return Ok(Next::Idle);
                }
                self.held = self.read(tap);
            }
            let Some(length) = self.held else { continue };
            if let Err(until) = self.limiter.admit(length as u64) {
                self.traffic.throttled += 1;
                return Ok(Next::At(until));
            }
            self.held = None;
            self.buffers.deliver(length, queue, memory)?;
            self.traffic.count(length);
        }
        Ok(Next::Now)
    }

    /// Returns the length of the frame, if one came that is fit to deliver.
    fn read(&mut self, tap: &Tap) -> Option<usize> {
        match self.buffers.fill_from(tap) {
            Ok(length) if (MIN_FRAME..=self.buffers.length).contains(&length) => {
                return Some(length);
            }
            Ok(_) => self.traffic.malformed += 1,
            Err(error) => {
                self.traffic.host_errors += u64::from(error != Errno::AGAIN);
                self.may_have_frames = false;
            }
        }
        None
    }
}

impl RxBuffers {
    /// Takes the buffers that the longest frame would need. Returns whether it has enough to read.
    fn gather(&mut self, queue: &mut Queue, memory: &GuestRam) -> Result<bool, DriverFault> {
        let memory = self.memory.get_or_insert_with(|| memory.clone());
        while self.chains.is_empty() || self.merges && self.length < MAX_FRAME {
            let Some(chain) = self.scratch.pop(queue, memory)? else {
                let has_whole_queue = self.chains.len() >= queue.size().into();
                return Ok(self.length >= self.expected || has_whole_queue);
            };
            let length = chain.writable.len();
            let pieces = chain.writable.pieces();
            // A driver has only so many descriptors, unless it offers some twice.
            if length < HEADER || self.pieces.len() + pieces.len() > QUEUE_SIZE.into() {
                return Err(DriverFault);
            }
            self.chains.push_back(Taken {
                head: chain.head,
                length,
                pieces: pieces.len(),
            });
            self.pieces.extend(pieces);
            self.length += length;
        }
        Ok(true)
    }

    /// A frame that does not fit gives a length beyond the room's.
    fn fill_from(&mut self, tap: &Tap) -> Result<usize, Errno> {
        // The tap cuts a frame short without a word, unless there is a byte to spill into.
        let mut spill = [0];
        self.pieces.push(Piece::new(spill.as_mut_slice().into()));
        // SAFETY: the pieces lie in `self.memory` or are `spill`, which is not otherwise used.
        let result = unsafe { Span::new(&mut self.pieces) }.read_from(tap, None);
        self.pieces.pop();
        result
    }

    /// Gives the driver, all at once, the chains that hold the first `length` bytes.
    fn deliver(
        &mut self,
        mut length: usize,
        queue: &mut Queue,
        memory: &GuestRam,
    ) -> Result<(), DriverFault> {
        let mut chains = 0_u16;
        let mut pieces = 0;
        loop {
            let chain = self.chains.pop_front().ok_or(DriverFault)?;
            let filled = u32::try_from(length.min(chain.length)).or(Err(DriverFault))?;
            (chains, pieces) = (chains + 1, pieces + chain.pieces);
            self.length -= chain.length;
            length = length.saturating_sub(chain.length);
            if length > 0 {
                used::add_unseen(queue, memory, chain.head, filled)?;
                continue;
            }
            // SAFETY: the pieces lie in `self.memory`.
            let mut frame = unsafe { Span::new(&mut self.pieces[..pieces]) };
            frame.skip(offset_of!(virtio_net_hdr_v1, num_buffers))?;
            frame.write(&chains.to_le_bytes())?;
            self.pieces.drain(..pieces);
            return Ok(queue.add_used(memory, chain.head, filled)?);
        }
    }
}
