//! The MMIO transport (virtio 1.2, section 4.2).
//!
//! vCPUs only touch registers. The queues are served by the device's own thread, which the guest
//! wakes through an ioeventfd and which answers through an irqfd.

use std::io;
use std::os::fd::AsFd;
use std::sync::Mutex;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use rustix::event::PollFlags;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueT};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use super::{Device, DriverFault, Slot};
use crate::devices::{borrow, event};
use crate::error::{Context, Result};
use crate::lifecycle::{Lifecycle, lock};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1;
const QUEUE_SIZE: u16 = 128;
const RUNNING: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

pub struct Transport {
    pub slot: Slot,
    state: Mutex<State>,
    memory: GuestMemoryMmap,
    notification: EventFd,
    interrupt: EventFd,
}

struct State {
    device: Box<dyn Device>,
    queues: Vec<Queue>,
    registers: Registers,
}

#[derive(Default)]
struct Registers {
    status: u32,
    interrupt_status: u32,
    device_features_word: u32,
    driver_features_word: u32,
    driver_features: [u32; 2],
    queue: u32,
}

impl Transport {
    pub fn new(
        slot: Slot,
        device: impl Device + 'static,
        memory: GuestMemoryMmap,
        interrupt: EventFd,
    ) -> Result<Self> {
        let queues = (0..device.queue_count())
            .map(|_| Queue::new(QUEUE_SIZE).map_err(io::Error::other))
            .collect::<io::Result<_>>()
            .context("create a virtqueue")?;
        Ok(Self {
            slot,
            state: Mutex::new(State {
                device: Box::new(device),
                queues,
                registers: Registers::default(),
            }),
            memory,
            notification: event()?,
            interrupt,
        })
    }

    pub fn register_notifications(&self, vm: &VmFd) -> Result<()> {
        let address = IoEventAddress::Mmio((self.slot.address + VIRTIO_MMIO_QUEUE_NOTIFY).into());
        (vm.register_ioevent(&self.notification, &address, NoDatamatch))
            .context("connect a device's notifications")
    }

    pub fn read(&self, offset: u32, data: &mut [u8]) {
        let state = lock(&self.state);
        data.fill(0);
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let space = state.device.config_space();
            for (to, from) in data.iter_mut().zip(space.iter().skip(offset as usize)) {
                *to = *from;
            }
        } else if let Ok(data) = <&mut [u8; 4]>::try_from(data) {
            *data = state.read(offset).to_le_bytes();
        }
    }

    pub fn write(&self, offset: u32, data: &[u8]) {
        if let Ok(value) = data.try_into() {
            lock(&self.state).write(offset, u32::from_le_bytes(value));
            if offset == VIRTIO_MMIO_STATUS {
                _ = self.notification.write(1);
            }
        }
    }

    /// The body of the device's thread.
    pub fn serve(&self, lifecycle: &Lifecycle) -> Result<()> {
        let result = self.work_until_end(lifecycle);
        lock(&self.state).device.close();
        result
    }

    fn work_until_end(&self, lifecycle: &Lifecycle) -> Result<()> {
        while !lifecycle.has_ended() {
            _ = self.notification.read();
            if self.process() {
                continue;
            }
            let state = lock(&self.state);
            let host_side = (state.is_running()).then(|| state.device.waits_for());
            drop(state);
            let fds: Vec<_> = (host_side.iter().flatten())
                .map(|(fd, flags)| (fd.as_fd(), *flags))
                .chain([(borrow(&self.notification), PollFlags::IN)])
                .collect();
            lifecycle.poll(&fds).context("wait for a device's work")?;
        }
        Ok(())
    }

    /// Lets the device work once. Returns whether it had anything to tell the guest.
    pub fn process(&self) -> bool {
        let mut state = lock(&self.state);
        if !state.is_running() {
            return false;
        }
        let reason = match state.process(&self.memory) {
            Ok(false) => return false,
            Ok(true) => VIRTIO_MMIO_INT_VRING,
            Err(DriverFault) => {
                state.device.reset();
                state.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
                VIRTIO_MMIO_INT_CONFIG
            }
        };
        state.registers.interrupt_status |= reason;
        drop(state);
        _ = self.interrupt.write(1);
        true
    }
}

impl State {
    fn is_running(&self) -> bool {
        self.registers.status & (RUNNING | VIRTIO_CONFIG_S_NEEDS_RESET) == RUNNING
    }

    /// Returns whether any buffer was used.
    fn process(&mut self, memory: &GuestMemoryMmap) -> Result<bool, DriverFault> {
        let used = |queues: &[Queue]| queues.iter().map(Queue::next_used).collect::<Vec<_>>();
        let before = used(&self.queues);
        self.device.process(&mut self.queues, memory)?;
        Ok(used(&self.queues) != before)
    }

    fn read(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue = self.queues.get(registers.queue as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.device.id(),
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let word = registers.device_features_word as usize;
                words(FEATURES).get(word).copied().unwrap_or(0)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt_status,
            VIRTIO_MMIO_STATUS => registers.status,
            // The length of a shared memory region that does not exist.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn write(&mut self, offset: u32, value: u32) {
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                let word = registers.driver_features_word as usize;
                if let Some(word) = registers.driver_features.get_mut(word) {
                    *word = value;
                }
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue = value,
            VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupt_status &= !value,
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => {
                if let Some(queue) = self.queues.get_mut(registers.queue as usize) {
                    write_queue(queue, offset, value);
                }
            }
        }
    }

    fn set_status(&mut self, mut status: u32) {
        if status == 0 {
            self.device.reset();
            self.queues.iter_mut().for_each(Queue::reset);
            self.registers = Registers::default();
            return;
        }
        if self.registers.driver_features != words(FEATURES) {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        // Only a reset clears bits.
        self.registers.status |= status;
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
