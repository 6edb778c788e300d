//! What a driver sets up on any transport: the device's status, its features and its queues
//! (virtio 1.2, chapter 2).

use std::io;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};

use super::device::{Device, DriverFault, QUEUE_SIZE, has_feature};
use crate::error::{Context, Result};

const RUNNING: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

pub struct Negotiation {
    pub device_id: u32,
    offered: u64,
    /// Transports pass features in words of 32 bits.
    accepted: [u32; 2],
    status: u32,
    pub queues: Vec<Queue>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct NegotiationState {
    pub status: u32,
    pub driver_features: [u32; 2],
    pub queues: Vec<SavedQueue>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct SavedQueue {
    size: u16,
    ready: bool,
    /// Of the descriptors, the driver's ring and the device's.
    addresses: [u64; 3],
    next_used: u16,
}

/// What a new status asks of the device.
pub enum Change {
    Activate { features: u64 },
    Reset,
}

impl Negotiation {
    pub fn new(device: &impl Device) -> Result<Self> {
        Ok(Self {
            device_id: device.id(),
            offered: device.features() | 1 << VIRTIO_F_VERSION_1,
            accepted: [0; 2],
            status: 0,
            queues: (0..device.queue_count())
                .map(|_| Queue::new(QUEUE_SIZE).map_err(io::Error::other))
                .collect::<io::Result<_>>()
                .context("create a virtqueue")?,
        })
    }

    #[expect(clippy::cast_possible_truncation, reason = "it splits the value")]
    pub fn offered_features(&self, word: u32) -> u32 {
        self.offered.unbounded_shr(word.saturating_mul(32)) as u32
    }

    /// It has no effect once the driver has said that it is done with the features.
    pub fn accept_features(&mut self, word: u32, features: u32) {
        if self.status & VIRTIO_CONFIG_S_FEATURES_OK == 0
            && let Some(accepted) = self.accepted.get_mut(word as usize)
        {
            *accepted = features;
        }
    }

    fn accepted_features(&self) -> u64 {
        let [low, high] = self.accepted.map(u64::from);
        high << 32 | low
    }

    pub fn status(&self) -> u32 {
        self.status
    }

    pub fn is_running(&self) -> bool {
        self.status & (RUNNING | VIRTIO_CONFIG_S_NEEDS_RESET) == RUNNING
    }

    pub fn ask_for_reset(&mut self) {
        self.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
    }

    pub fn set_status(&mut self, mut status: u32) -> Option<Change> {
        if status == 0 {
            self.queues.iter_mut().for_each(Queue::reset);
            self.accepted = [0; 2];
            self.status = 0;
            return Some(Change::Reset);
        }
        let features = self.accepted_features();
        if features & !self.offered != 0 || !has_feature(features, VIRTIO_F_VERSION_1) {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        let was_running = self.is_running();
        // Only a reset clears bits.
        self.status |= status;
        if was_running || !self.is_running() {
            return None;
        }
        for queue in &mut self.queues {
            queue.set_event_idx(has_feature(features, VIRTIO_RING_F_EVENT_IDX));
        }
        Some(Change::Activate { features })
    }

    pub fn save(&self) -> NegotiationState {
        let save = |queue: &Queue| SavedQueue {
            size: queue.size(),
            ready: queue.ready(),
            addresses: [queue.desc_table(), queue.avail_ring(), queue.used_ring()],
            next_used: queue.next_used(),
        };
        NegotiationState {
            status: self.status,
            driver_features: self.accepted,
            queues: self.queues.iter().map(save).collect(),
        }
    }

    /// Returns the features that the driver has accepted, if the device is running.
    pub fn restore(&mut self, state: &NegotiationState) -> Result<Option<u64>, DriverFault> {
        self.status = state.status;
        self.accepted = state.driver_features;
        let features = self.accepted_features();
        let is_running = self.is_running();
        if state.queues.len() != self.queues.len() || is_running && features & !self.offered != 0 {
            return Err(DriverFault);
        }
        for (queue, saved) in self.queues.iter_mut().zip(&state.queues) {
            let [desc_table, avail_ring, used_ring] = saved.addresses;
            *queue = Queue::try_from(QueueState {
                max_size: QUEUE_SIZE,
                next_avail: saved.next_used,
                next_used: saved.next_used,
                event_idx_enabled: is_running && has_feature(features, VIRTIO_RING_F_EVENT_IDX),
                size: saved.size,
                ready: saved.ready,
                desc_table,
                avail_ring,
                used_ring,
            })?;
        }
        Ok(is_running.then_some(features))
    }
}
