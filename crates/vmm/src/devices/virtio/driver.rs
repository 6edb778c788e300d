//! Plays the guest's driver, through the transport's registers, for tests and fuzzers.

#![allow(clippy::cast_possible_truncation, clippy::unwrap_used)]
#![cfg_attr(not(test), allow(dead_code, reason = "fuzzers use only a part"))]

use std::sync::Arc;

use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::mmio::{MmioInterrupt, MmioTransport};
use super::{Device, Next, QUEUE_SIZE, VirtioCore};
use crate::arch::x86::MmioSlot;
use crate::config::Chipset;
use crate::devices::event;
use crate::memory::{self, Anonymous, GuestRam};

pub const MEMORY: u64 = 1 << 20;
/// From here on the memory is free for buffers.
pub const BUFFERS: u64 = 0x1_0000;
/// Where a queue's rings are, from its descriptors.
pub const AVAILABLE: u64 = 0x1000;
pub const USED: u64 = 0x2000;

pub struct Driver<D> {
    pub core: Arc<VirtioCore<D>>,
    pub transport: MmioTransport,
    memory: GuestRam,
    features: u64,
    queues: Vec<Progress>,
}

#[derive(Clone, Default)]
struct Progress {
    descriptors: u16,
    offered: u16,
    collected: u16,
}

/// Where a queue's descriptors are.
pub fn ring(queue: usize) -> u64 {
    0x1000 + 0x3000 * queue as u64
}

impl<D: Device + 'static> Driver<D> {
    /// Accepts `features`, and sets up every queue.
    pub fn start(device: D, features: u64) -> Self {
        let memory = memory::map(Some(0..MEMORY), &Anonymous, false).unwrap();
        let queues = vec![Progress::default(); device.queue_count()];
        let slot = MmioSlot::new(0, Chipset::Reduced);
        let interrupt = Arc::new(MmioInterrupt::new(event::new().unwrap()).unwrap());
        let core = Arc::new(VirtioCore::new(device, memory.clone(), interrupt.clone()).unwrap());
        let mut driver = Self {
            transport: MmioTransport::new("device".into(), slot, core.clone(), interrupt),
            core,
            memory,
            features: features | 1 << VIRTIO_F_VERSION_1,
            queues,
        };
        driver.restart();
        driver
    }

    pub fn restart(&mut self) {
        self.set(VIRTIO_MMIO_STATUS, 0);
        for word in 0..2 {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, word);
            self.set(
                VIRTIO_MMIO_DRIVER_FEATURES,
                (self.features >> (32 * word)) as u32,
            );
        }
        self.queues.fill(Progress::default());
        for queue in 0..self.queues.len() {
            self.put(ring(queue), &[0; 0x3000]);
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, ring(queue) as u32);
            self.set(
                VIRTIO_MMIO_QUEUE_AVAIL_LOW,
                (ring(queue) + AVAILABLE) as u32,
            );
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, (ring(queue) + USED) as u32);
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        self.set(VIRTIO_MMIO_STATUS, 0xf);
    }

    pub fn set(&self, register: u32, value: u32) {
        self.transport.write(register, &value.to_le_bytes());
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.transport.read(register, &mut value);
        u32::from_le_bytes(value)
    }

    pub fn needs_reset(&self) -> bool {
        self.get(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    /// Reads and acknowledges the reasons for an interrupt.
    pub fn interrupts(&self) -> u32 {
        let reasons = self.get(VIRTIO_MMIO_INTERRUPT_STATUS);
        self.set(VIRTIO_MMIO_INTERRUPT_ACK, reasons);
        reasons
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.memory
            .write_slice(bytes, GuestAddress(address))
            .unwrap();
    }

    pub fn bytes(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory
            .read_slice(&mut bytes, GuestAddress(address))
            .unwrap();
        bytes
    }

    /// Offers a chain of buffers: each an address, a length, and whether the device may write it.
    /// Returns its head. Descriptors are used in turn, and overwritten after a full round.
    pub fn offer(&mut self, queue: usize, chain: &[(u64, u32, bool)]) -> u16 {
        let head = self.queues[queue].descriptors;
        let link = |(count, &(address, length, is_writable)): (u16, _)| {
            let flags = VRING_DESC_F_WRITE * u32::from(is_writable)
                + VRING_DESC_F_NEXT * u32::from(usize::from(count) < chain.len());
            Descriptor::new(address, length, flags as u16, (head + count) % QUEUE_SIZE)
        };
        self.offer_descriptors(queue, &(1..).zip(chain).map(link).collect::<Vec<_>>())
    }

    /// As `offer`, with the flags and links left to the caller.
    pub fn offer_descriptors(&mut self, queue: usize, chain: &[Descriptor]) -> u16 {
        let Progress {
            descriptors: head,
            offered,
            ..
        } = self.queues[queue];
        for (index, descriptor) in (head..).zip(chain) {
            let address = ring(queue) + 16 * u64::from(index % QUEUE_SIZE);
            self.put(address, descriptor.as_slice());
        }
        let available = ring(queue) + AVAILABLE;
        let count = offered.wrapping_add(1);
        let entry = available + 4 + 2 * u64::from(offered % QUEUE_SIZE);
        self.put(entry, &head.to_le_bytes());
        self.put(available + 2, &count.to_le_bytes());
        self.queues[queue].descriptors = (head + chain.len() as u16) % QUEUE_SIZE;
        self.queues[queue].offered = count;
        head
    }

    /// Lets the device work until it rests, which it must.
    pub fn settle(&self) -> Next {
        let mut turns = (0..2000).map(|_| self.core.process(true));
        turns.find(|&next| next != Next::Now).unwrap()
    }

    pub fn used_index(&self, queue: usize) -> u16 {
        self.memory
            .read_obj(GuestAddress(ring(queue) + USED + 2))
            .unwrap()
    }

    /// The head and the length of each chain that has come back since the last call.
    pub fn used(&mut self, queue: usize) -> Vec<(u16, u32)> {
        let used = ring(queue) + USED;
        let end = self.used_index(queue);
        let start = std::mem::replace(&mut self.queues[queue].collected, end);
        let entry = |index: u16| {
            let address = used + 4 + 8 * u64::from(start.wrapping_add(index) % QUEUE_SIZE);
            let [head, length]: [u32; 2] = self.memory.read_obj(GuestAddress(address)).unwrap();
            (head as u16, length)
        };
        (0..end.wrapping_sub(start)).map(entry).collect()
    }

    /// Does one thing that no sound driver would, or starts again as a sound one.
    pub fn abuse(&mut self, script: &mut Script<'_>) {
        let queue = script.below(self.queues.len() as u64) as usize;
        match script.below(8) {
            0 => self.set(script.below(0x48) as u32 * 4, script.number() as u32),
            1 => {
                let data = &mut script.number().to_le_bytes()[..script.below(9) as usize];
                self.transport.write(script.below(0x120) as u32, data);
                self.transport.read(script.number() as u32, data);
            }
            2 => {
                let place = ring(queue) + script.below(3) * 0x1000 + script.below(0x210);
                self.put(place, &script.number().to_le_bytes());
            }
            3 | 4 => {
                let count = script.below(4);
                let mut descriptor = |_| {
                    let address = script.number();
                    let length = script.number() as u32;
                    Descriptor::new(
                        address,
                        length,
                        script.below(8) as u16,
                        script.number() as u16,
                    )
                };
                self.offer_descriptors(queue, &(0..count).map(&mut descriptor).collect::<Vec<_>>());
            }
            _ => self.restart(),
        }
    }
}

/// Bytes, read as a series of choices. Past their end every choice is zero.
pub struct Script<'a>(pub &'a [u8]);

impl Script<'_> {
    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.bits(64 - limit.leading_zeros()) % limit
    }

    /// Small numbers are the meaningful ones, and so are those near the top, so every magnitude
    /// is equally likely from either end.
    pub fn number(&mut self) -> u64 {
        let form = self.bits(8);
        let bits = form as u32 % 64;
        let number = self.bits(bits) & ((1 << bits) - 1);
        if form >= 224 { !number } else { number }
    }

    /// Cuts a buffer into at most four, of which some may be empty, for [`Driver::offer`].
    pub fn cut(&mut self, address: u64, length: usize, is_writable: bool) -> Vec<(u64, u32, bool)> {
        let length = length as u64;
        let mut ends = Vec::from_iter((0..self.below(4)).map(|_| self.below(length + 1)));
        ends.extend([0, length]);
        ends.sort_unstable();
        let part = |ends: &[u64]| (address + ends[0], (ends[1] - ends[0]) as u32, is_writable);
        ends.windows(2).map(part).collect()
    }

    fn bits(&mut self, count: u32) -> u64 {
        let length = (count.div_ceil(8) as usize).min(self.0.len());
        let bytes = self.0.split_off(..length).unwrap_or_default();
        bytes
            .iter()
            .fold(0, |number, &byte| number << 8 | u64::from(byte))
    }
}

/// Runs `exercise` on random bytes, once for each seed below `seeds`.
#[cfg(test)]
pub fn for_each_seed(seeds: u64, exercise: fn(&[u8])) {
    for seed in 0..seeds {
        let mut input = [0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let outcome = std::panic::catch_unwind(|| exercise(&input));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}
