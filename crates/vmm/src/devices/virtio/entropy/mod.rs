//! The entropy device (virtio 1.2, section 5.4), fed by the host's `getrandom`.

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use virtio_queue::{Queue, QueueOwnedT, QueueT};

use super::chain::{Chain, Span};
use super::limiter::Limiter;
use super::{Attacher, Device, DriverFault, Next};
use crate::config::{Entropy, Machine};
use crate::error::Result;
use crate::memory::GuestRam;
use crate::sandbox::Role;

/// A larger request gets this much, which the specification allows.
const MAX_REQUEST: usize = 64 << 10;
/// The most requests in one turn.
const BATCH: usize = 16;

/// What the entropy device has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EntropyStatistics {
    /// Requests answered.
    pub requests: u64,
    /// The bytes given.
    pub bytes: u64,
    /// Times that the rate limit made a request wait.
    pub throttled: u64,
}

pub const NAME: &str = "entropy";

pub fn attach(machine: &Machine, attacher: &mut Attacher<'_>) -> Result<()> {
    if let Some(settings) = &machine.entropy {
        attacher.add(NAME, NAME, Role::Entropy, EntropyDevice::new(settings))?;
    }
    Ok(())
}

pub struct EntropyDevice {
    limiter: Limiter,
    chain: Chain,
    pub statistics: EntropyStatistics,
}

impl EntropyDevice {
    pub fn new(settings: &Entropy) -> Self {
        Self {
            limiter: Limiter::new(settings.limit),
            chain: Chain::default(),
            statistics: EntropyStatistics::default(),
        }
    }
}

/// Returns how many bytes it wrote: all, unless the host has none to give.
fn fill(span: &mut Span<'_>) -> Result<usize, DriverFault> {
    let mut bytes = [0; 4096];
    let length = span.len();
    let mut written = 0;
    while written < length {
        let wanted = bytes.len().min(length - written);
        let Ok(count) = getrandom(&mut bytes[..wanted], GetRandomFlags::empty()) else {
            break;
        };
        span.write(&bytes[..count])?;
        written += count;
    }
    Ok(written)
}

impl Device for EntropyDevice {
    fn id(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn queue_count(&self) -> usize {
        1
    }

    fn config_space(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestRam,
        _host_ready: bool,
    ) -> Result<Next, DriverFault> {
        let [queue] = queues else {
            return Err(DriverFault);
        };
        for _ in 0..BATCH {
            let Some(mut buffers) = self.chain.pop(queue, memory)? else {
                return Ok(Next::Idle);
            };
            buffers.writable.truncate(MAX_REQUEST);
            if let Err(later) = self.limiter.admit(buffers.writable.len() as u64) {
                queue.go_to_previous_position();
                self.statistics.throttled += 1;
                return Ok(Next::At(later));
            }
            let written = u32::try_from(fill(&mut buffers.writable)?).or(Err(DriverFault))?;
            queue.add_used(memory, buffers.head, written)?;
            self.statistics.requests += 1;
            self.statistics.bytes += u64::from(written);
        }
        Ok(Next::Now)
    }

    fn reset(&mut self) {}
}

#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
#[cfg(test)]
mod tests;
