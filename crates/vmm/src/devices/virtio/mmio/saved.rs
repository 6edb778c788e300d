//! A transport in a snapshot.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_INT_CONFIG;
use virtio_queue::{Queue, QueueT};

use super::Transport;
use crate::devices::virtio::chain::Chain;
use crate::devices::virtio::registers::RegistersState;
use crate::devices::virtio::{Device, DriverFault};
use crate::lifecycle::lock;

#[derive(Debug, Deserialize, Serialize)]
pub struct TransportState {
    registers: RegistersState,
    config: Vec<u8>,
    config_generation: u32,
    unread_interrupts: u32,
}

/// The machine must be paused for each of these.
impl<D: Device + ?Sized> Transport<D> {
    pub fn save(&self) -> TransportState {
        let (state, config) = (self.state(), lock(&self.config));
        TransportState {
            registers: state.registers.save(),
            config: config.bytes.clone(),
            config_generation: config.generation,
            unread_interrupts: self.interrupt.unread(),
        }
    }

    /// The interrupt controllers must be restored already.
    pub fn restore(&self, saved: &TransportState) -> Result<(), DriverFault> {
        let mut state = self.state();
        let features = state.registers.restore(&saved.registers)?;
        state.announced = (state.registers.queues.iter().map(Queue::next_used)).collect();
        for (index, word) in saved.config.chunks(4).enumerate() {
            state.device.write_config(4 * index, word);
        }
        let mut config = lock(&self.config);
        (config.bytes, config.generation) = (saved.config.clone(), saved.config_generation);
        drop(config);
        // A disk may have another size by now.
        let has_changed = self.publish_config(&state.device) && features.is_some();
        // KVM may not have raised the last interrupt yet when it was saved.
        match saved.unread_interrupts
            | if has_changed {
                VIRTIO_MMIO_INT_CONFIG
            } else {
                0
            } {
            0 => {}
            reasons => self.interrupt.raise(reasons),
        }
        if let Some(features) = features {
            state.device.activate(features)?;
            state.host_ready = true;
            _ = self.notification.write(1);
        }
        Ok(())
    }

    /// A buffer is marked when it is taken, so one that is held through a snapshot needs it again.
    pub fn mark_held_buffers_dirty(&self) {
        for queue in &self.state().registers.queues {
            let Ok(mut rewound) = Queue::try_from(queue.state()) else {
                continue;
            };
            rewound.set_next_avail(queue.next_used());
            for _ in 0..queue.next_avail().wrapping_sub(queue.next_used()) {
                _ = Chain::default().pop(&mut rewound, &self.memory);
            }
        }
    }
}
