//! The registers by which a driver sets a device up (virtio 1.2, section 4.2.2).

use std::io;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};

use super::{Device, DriverFault, QUEUE_SIZE, has_feature};
use crate::error::{Context, Result};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const RUNNING: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

pub struct Registers {
    device_id: u32,
    offered: u64,
    written: Written,
    pub queues: Vec<Queue>,
}

/// What a reset clears.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Written {
    status: u32,
    device_features_word: u32,
    driver_features_word: u32,
    driver_features: [u32; 2],
    queue: u32,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct RegistersState {
    written: Written,
    queues: Vec<SavedQueue>,
}

#[derive(Debug, Deserialize, Serialize)]
struct SavedQueue {
    size: u16,
    ready: bool,
    /// Of the descriptors, the driver's ring and the device's.
    addresses: [u64; 3],
    next_used: u16,
}

/// What a write asks of the device.
pub enum Change {
    Activate { features: u64 },
    Reset,
}

impl Registers {
    pub fn new(device: &impl Device) -> Result<Self> {
        Ok(Self {
            device_id: device.id(),
            offered: device.features() | 1 << VIRTIO_F_VERSION_1,
            written: Written::default(),
            queues: (0..device.queue_count())
                .map(|_| Queue::new(QUEUE_SIZE).map_err(io::Error::other))
                .collect::<io::Result<_>>()
                .context("create a virtqueue")?,
        })
    }

    pub fn save(&self) -> RegistersState {
        let save = |queue: &Queue| SavedQueue {
            size: queue.size(),
            ready: queue.ready(),
            addresses: [queue.desc_table(), queue.avail_ring(), queue.used_ring()],
            next_used: queue.next_used(),
        };
        RegistersState {
            written: self.written.clone(),
            queues: self.queues.iter().map(save).collect(),
        }
    }

    /// Returns the features that the driver has accepted, if the device is running.
    pub fn restore(&mut self, state: &RegistersState) -> Result<Option<u64>, DriverFault> {
        self.written = state.written.clone();
        let (features, is_running) = (self.accepted(), self.is_running());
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

    fn accepted(&self) -> u64 {
        let [low, high] = self.written.driver_features.map(u64::from);
        high << 32 | low
    }

    pub fn is_running(&self) -> bool {
        self.written.status & (RUNNING | VIRTIO_CONFIG_S_NEEDS_RESET) == RUNNING
    }

    pub fn ask_for_reset(&mut self) {
        self.written.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
    }

    pub fn read(&self, offset: u32) -> u32 {
        let queue = self.queues.get(self.written.queue as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.device_id,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let word = self.written.device_features_word as usize;
                words(self.offered).get(word).copied().unwrap_or(0)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_STATUS => self.written.status,
            // The length of a shared memory region that does not exist.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u32, value: u32) -> Option<Change> {
        let written = &mut self.written;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => written.device_features_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => written.driver_features_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES if written.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 => {
                let word = written.driver_features_word as usize;
                *written.driver_features.get_mut(word)? = value;
            }
            VIRTIO_MMIO_QUEUE_SEL => written.queue = value,
            VIRTIO_MMIO_STATUS => return self.set_status(value),
            _ => write_queue(self.queues.get_mut(written.queue as usize)?, offset, value),
        }
        None
    }

    fn set_status(&mut self, mut status: u32) -> Option<Change> {
        if status == 0 {
            self.queues.iter_mut().for_each(Queue::reset);
            self.written = Written::default();
            return Some(Change::Reset);
        }
        let features = self.accepted();
        if features & !self.offered != 0 || !has_feature(features, VIRTIO_F_VERSION_1) {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        let was_running = self.is_running();
        // Only a reset clears bits.
        self.written.status |= status;
        if was_running || !self.is_running() {
            return None;
        }
        for queue in &mut self.queues {
            queue.set_event_idx(has_feature(features, VIRTIO_RING_F_EVENT_IDX));
        }
        Some(Change::Activate { features })
    }
}

fn write_queue(queue: &mut Queue, offset: u32, value: u32) {
    let half = Some(value);
    match offset {
        VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
        _ if queue.ready() => {}
        VIRTIO_MMIO_QUEUE_NUM => queue.set_size(value.try_into().unwrap_or(0)),
        VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(half, None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, half),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(half, None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, half),
        VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(half, None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, half),
        _ => {}
    }
}

#[expect(clippy::cast_possible_truncation, reason = "it splits the value")]
fn words(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}
