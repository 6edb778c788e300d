//! The transport's registers (virtio 1.2, section 4.2.2).

use std::io;
use std::sync::{Arc, Mutex};

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueT};

use super::interrupt::MmioInterrupt;
use crate::arch::x86::MmioSlot;
use crate::devices::virtio::core::{CoreState, VirtioCore};
use crate::devices::virtio::device::{BackendEvents, DriverFault};
use crate::devices::virtio::negotiation::Negotiation;
use crate::error::{Context, Result};
use crate::sys::lock;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const CONNECT: &str = "connect a device's notifications";

pub struct MmioTransport {
    pub name: String,
    pub slot: MmioSlot,
    pub core: Arc<VirtioCore>,
    interrupt: Arc<MmioInterrupt>,
    selectors: Mutex<Selectors>,
}

/// The registers that choose what other registers stand for.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Selectors {
    pub device_features_word: u32,
    pub driver_features_word: u32,
    pub queue: u32,
}

/// A device and its transport in a snapshot.
#[derive(Debug, Deserialize, Serialize)]
pub struct MmioState {
    pub slot: u32,
    pub selectors: Selectors,
    pub unread_interrupts: u32,
    pub core: CoreState,
}

impl MmioTransport {
    pub fn new(
        name: String,
        slot: MmioSlot,
        core: Arc<VirtioCore>,
        interrupt: Arc<MmioInterrupt>,
    ) -> Self {
        Self {
            name,
            slot,
            core,
            interrupt,
            selectors: Mutex::default(),
        }
    }

    /// Has KVM take the two writes that a running driver makes, so that they need no vCPU's help.
    pub fn connect(&self, vm: &VmFd, has_backend: bool) -> Result<()> {
        let connect = |register, event| {
            vm.register_ioevent(event, &address_of(self.slot, register), NoDatamatch)
                .context(CONNECT)
        };
        if !has_backend {
            connect(VIRTIO_MMIO_QUEUE_NOTIFY, &self.core.notification)?;
        }
        connect(VIRTIO_MMIO_INTERRUPT_ACK, &self.interrupt.acknowledgement)
    }

    pub fn read(&self, offset: u32, data: &mut [u8]) {
        data.fill(0);
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.core.read_config(offset as usize, data);
        } else if let Ok(data) = <&mut [u8; 4]>::try_from(data) {
            let value = match offset {
                VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt.status(),
                VIRTIO_MMIO_CONFIG_GENERATION => self.core.config_generation(),
                _ => {
                    let selectors = *lock(&self.selectors);
                    self.core.negotiate(|it| read_setup(it, selectors, offset))
                }
            };
            *data = value.to_le_bytes();
        }
    }

    pub fn write(&self, offset: u32, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.core.write_config(offset as usize, data);
        } else if let Ok(value) = data.try_into() {
            self.write_register(offset, u32::from_le_bytes(value));
        }
    }

    fn write_register(&self, offset: u32, value: u32) {
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.core.wake(),
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.interrupt.acknowledgement.write(1),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => lock(&self.selectors).device_features_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => lock(&self.selectors).driver_features_word = value,
            VIRTIO_MMIO_QUEUE_SEL => lock(&self.selectors).queue = value,
            VIRTIO_MMIO_STATUS => {
                if value == 0 {
                    *lock(&self.selectors) = Selectors::default();
                }
                self.core.set_status(value);
            }
            _ => {
                let selectors = *lock(&self.selectors);
                self.core
                    .negotiate(|it| write_setup(it, selectors, offset, value));
            }
        }
    }

    pub fn save(&self) -> io::Result<MmioState> {
        Ok(MmioState {
            slot: self.slot.index,
            selectors: *lock(&self.selectors),
            unread_interrupts: self.interrupt.unread(),
            core: self.core.save()?,
        })
    }

    pub fn restore(&self, saved: &MmioState) -> Result<(), DriverFault> {
        *lock(&self.selectors) = saved.selectors;
        // KVM may not have raised the last interrupt yet when it was saved.
        if saved.unread_interrupts != 0 {
            self.interrupt.raise(saved.unread_interrupts);
        }
        self.core.restore(&saved.core)
    }
}

/// Has KVM pass notifications and interrupts straight between the guest and a backend.
pub fn connect_backend(vm: &VmFd, slot: MmioSlot, events: &BackendEvents) -> Result<()> {
    let address = address_of(slot, VIRTIO_MMIO_QUEUE_NOTIFY);
    for (queue, kick) in (0_u32..).zip(&events.kicks) {
        vm.register_ioevent(kick, &address, queue)
            .context(CONNECT)?;
    }
    vm.register_irqfd(&events.call, slot.irq).context(CONNECT)
}

fn address_of(slot: MmioSlot, register: u32) -> IoEventAddress {
    IoEventAddress::Mmio((slot.address + register).into())
}

fn read_setup(negotiation: &Negotiation, selectors: Selectors, offset: u32) -> u32 {
    let queue = negotiation.queues.get(selectors.queue as usize);
    match offset {
        VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
        VIRTIO_MMIO_VERSION => VERSION,
        VIRTIO_MMIO_DEVICE_ID => negotiation.device_id,
        VIRTIO_MMIO_DEVICE_FEATURES => negotiation.offered_features(selectors.device_features_word),
        VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
        VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
        VIRTIO_MMIO_STATUS => negotiation.status(),
        // The length of a shared memory region that does not exist.
        VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
        _ => 0,
    }
}

fn write_setup(negotiation: &mut Negotiation, selectors: Selectors, offset: u32, value: u32) {
    if offset == VIRTIO_MMIO_DRIVER_FEATURES {
        return negotiation.accept_features(selectors.driver_features_word, value);
    }
    let Some(queue) = negotiation.queues.get_mut(selectors.queue as usize) else {
        return;
    };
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
