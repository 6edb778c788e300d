//! The memory balloon (virtio 1.2, section 5.5), with statistics and free page reporting.

#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
mod pages;
mod statistics;

use std::time::{Duration, Instant};

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use virtio_queue::{Queue, QueueT};

pub use statistics::BalloonStatistics;

use super::chain::{Buffers, Chain};
use super::{Attacher, Device, DriverFault, Next, has_feature};
use crate::config::{Balloon, Machine};
use crate::error::{Error, Result};
use crate::memory::GuestRam;
use crate::sandbox::Role;

const FEATURE_STATISTICS: u32 = 1;
const FEATURE_DEFLATE_ON_OOM: u32 = 2;
const FEATURE_REPORTING: u32 = 5;

const PAGES_PER_MIB: u32 = 256;
/// Where the driver writes how many pages the balloon holds.
const ACTUAL_OFFSET: usize = 4;
/// The most buffers of each queue in one turn.
const BATCH: usize = 16;

pub const NAME: &str = "balloon";

pub fn attach(machine: &Machine, attacher: &mut Attacher<'_>) -> Result<()> {
    if let Some(settings) = machine.balloon {
        let balloon = BalloonDevice::new(settings, machine.memory_mib);
        attacher.add(NAME, NAME, Role::Balloon, balloon)?;
    }
    Ok(())
}

pub struct BalloonDevice {
    settings: Balloon,
    memory_mib: u64,
    features: u64,
    actual_pages: [u8; 4],
    guest_figures: statistics::Figures,
    /// The buffer that had the last figures, and when to ask for more by giving it back.
    held: Option<(u16, Instant)>,
    has_stopped_huge_pages: bool,
    chain: Chain,
}

impl BalloonDevice {
    pub fn new(settings: Balloon, memory_mib: u64) -> Self {
        Self {
            settings,
            memory_mib,
            features: 0,
            actual_pages: [0; 4],
            guest_figures: statistics::Figures::default(),
            held: None,
            has_stopped_huge_pages: false,
            chain: Chain::default(),
        }
    }

    pub fn settings(&self) -> Balloon {
        self.settings
    }

    pub fn resize(&mut self, target_mib: u32) -> Result<()> {
        self.adopt(Balloon {
            target_mib,
            ..self.settings
        })
    }

    pub fn set_statistics_interval(&mut self, interval: Duration) -> Result<()> {
        self.require_statistics()?;
        self.adopt(Balloon {
            statistics_interval: Some(interval),
            ..self.settings
        })?;
        self.held = self.held.map(|(head, _)| (head, Instant::now()));
        Ok(())
    }

    pub fn statistics(&self) -> Result<BalloonStatistics> {
        self.require_statistics()?;
        let actual_pages = u32::from_le_bytes(self.actual_pages);
        Ok(BalloonStatistics {
            target_pages: self.target_pages(),
            actual_pages,
            target_mib: self.settings.target_mib,
            actual_mib: actual_pages / PAGES_PER_MIB,
            guest: self.guest_figures.named(),
        })
    }

    fn adopt(&mut self, settings: Balloon) -> Result<()> {
        settings.check(self.memory_mib)?;
        self.settings = settings;
        Ok(())
    }

    fn require_statistics(&self) -> Result<Duration> {
        self.settings.statistics_interval.ok_or_else(|| {
            let message = "the balloon's statistics are off; give them an interval before boot";
            Error::Config(message.into())
        })
    }

    fn target_pages(&self) -> u32 {
        self.settings.target_mib.saturating_mul(PAGES_PER_MIB)
    }

    fn take_figures(&mut self, queue: &mut Queue, memory: &GuestRam) -> Result<Next, DriverFault> {
        let now = Instant::now();
        if let Some(buffers) = self.chain.pop(queue, memory)? {
            // A driver has one buffer for this.
            let (None, Some(interval)) = (self.held, self.settings.statistics_interval) else {
                return Err(DriverFault);
            };
            self.guest_figures.update(buffers.readable);
            self.held = Some((buffers.head, now + interval));
        }
        if let Some((head, _)) = self.held.take_if(|(_, due)| *due <= now) {
            queue.add_used(memory, head, 0)?;
        }
        Ok(self.held.map_or(Next::Idle, |(_, due)| Next::At(due)))
    }
}

/// Gives each buffer back once `act` has seen it.
fn serve(
    chain: &mut Chain,
    queue: &mut Queue,
    memory: &GuestRam,
    mut act: impl FnMut(Buffers<'_>),
) -> Result<Next, DriverFault> {
    for _ in 0..BATCH {
        let Some(buffers) = chain.pop(queue, memory)? else {
            return Ok(Next::Idle);
        };
        let head = buffers.head;
        act(buffers);
        queue.add_used(memory, head, 0)?;
    }
    Ok(Next::Now)
}

impl Device for BalloonDevice {
    fn id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn queue_count(&self) -> usize {
        2 + usize::from(self.settings.statistics_interval.is_some())
            + usize::from(self.settings.free_page_reporting)
    }

    fn features(&self) -> u64 {
        u64::from(self.settings.statistics_interval.is_some()) << FEATURE_STATISTICS
            | u64::from(self.settings.deflate_on_oom) << FEATURE_DEFLATE_ON_OOM
            | u64::from(self.settings.free_page_reporting) << FEATURE_REPORTING
    }

    fn config_space(&self) -> Vec<u8> {
        [self.target_pages().to_le_bytes(), self.actual_pages].concat()
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        if let Some(start) = offset.checked_sub(ACTUAL_OFFSET)
            && let Some(bytes) = self.actual_pages.get_mut(start..start + data.len())
        {
            bytes.copy_from_slice(data);
        }
    }

    fn activate(&mut self, features: u64) -> Result<(), DriverFault> {
        self.features = features;
        Ok(())
    }

    fn process(
        &mut self,
        queues: &mut [Queue],
        memory: &GuestRam,
        _host_ready: bool,
    ) -> Result<Next, DriverFault> {
        let [inflate, deflate, optional @ ..] = queues else {
            return Err(DriverFault);
        };
        let mut next = serve(&mut self.chain, inflate, memory, |buffers| {
            if !std::mem::replace(&mut self.has_stopped_huge_pages, true) {
                pages::stop_making_huge(memory);
            }
            pages::release_listed(buffers.readable, memory);
        })?;
        // A page comes back when the guest touches it.
        next = next.min(serve(&mut self.chain, deflate, memory, |_| ())?);

        // A feature that the driver has declined leaves no gap among the queues.
        let features = self.features;
        let mut optional = optional.iter_mut();
        let mut queue_for = |feature| has_feature(features, feature).then(|| optional.next())?;
        if let Some(queue) = queue_for(FEATURE_STATISTICS) {
            next = next.min(self.take_figures(queue, memory)?);
        }
        if let Some(queue) = queue_for(FEATURE_REPORTING) {
            let release = |buffers: Buffers<'_>| pages::release_all(buffers.writable, memory);
            next = next.min(serve(&mut self.chain, queue, memory, release)?);
        }
        Ok(next)
    }

    fn reset(&mut self) {
        (self.actual_pages, self.held) = ([0; 4], None);
        self.guest_figures = statistics::Figures::default();
    }
}

#[cfg(test)]
mod tests;
