//! Frames from the guest.

use virtio_queue::{Queue, QueueOwnedT, QueueT};

use super::frame::{FRAMES_PER_TURN, MAX_FRAME, MIN_FRAME};
use super::{Tap, Traffic};
use crate::config::RateLimit;
use crate::devices::virtio::chain::Chain;
use crate::devices::virtio::limiter::Limiter;
use crate::devices::virtio::{DriverFault, Next};
use crate::memory::GuestRam;

pub struct Transmitter {
    pub limiter: Limiter,
    pub traffic: Traffic,
    chain: Chain,
}

impl Transmitter {
    pub fn new(limit: RateLimit) -> Self {
        Self {
            limiter: Limiter::new(limit),
            traffic: Traffic::default(),
            chain: Chain::default(),
        }
    }

    pub fn process(
        &mut self,
        queue: &mut Queue,
        memory: &GuestRam,
        tap: &Tap,
    ) -> Result<Next, DriverFault> {
        for _ in 0..FRAMES_PER_TURN {
            let Some(frame) = self.chain.pop(queue, memory)? else {
                return Ok(Next::Idle);
            };
            let length = frame.readable.len();
            if !(MIN_FRAME..=MAX_FRAME).contains(&length) {
                self.traffic.malformed += 1;
            } else if let Err(until) = self.limiter.admit(length as u64) {
                self.traffic.throttled += 1;
                queue.go_to_previous_position();
                return Ok(Next::At(until));
            } else if frame.readable.write_to(tap, None).is_ok() {
                self.traffic.count(length);
            } else {
                self.traffic.host_errors += 1;
            }
            queue.add_used(memory, frame.head, 0)?;
        }
        Ok(Next::Now)
    }
}
