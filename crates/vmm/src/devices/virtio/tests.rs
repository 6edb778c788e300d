//! The transport and the chains, with a device that only gives its buffers back.

#![allow(clippy::cast_possible_truncation)]

use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_FEATURES_OK;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::*;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};

use super::chain::Chain;
use super::driver::{AVAILABLE, BUFFERS, Driver, MEMORY, USED, ring};
use super::*;
use crate::memory::GuestRam;

const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;

#[derive(Default)]
struct Echo(Chain);

impl Device for Echo {
    fn id(&self) -> u32 {
        0
    }

    fn queue_count(&self) -> usize {
        1
    }

    fn features(&self) -> u64 {
        EVENT_IDX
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
        while let Some(buffers) = self.0.pop(&mut queues[0], memory)? {
            queues[0].add_used(memory, buffers.head, 0)?;
        }
        Ok(Next::Idle)
    }

    fn reset(&mut self) {}
}

/// Returns the reasons for an interrupt after one more buffer.
fn round(driver: &mut Driver<Echo>) -> u32 {
    driver.offer(0, &[(BUFFERS, 1, false)]);
    driver.settle();
    assert_eq!(driver.used(0).len(), 1);
    driver.interrupts()
}

#[test]
fn a_bad_chain_stops_the_device_until_it_is_reset() {
    let [next, write, indirect] =
        [VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_DESC_F_INDIRECT].map(|flag| flag as u16);
    let link = |flags, to| Descriptor::new(BUFFERS, 16, flags, to);
    let mut driver = Driver::start(Echo::default(), 0);
    for chain in [
        &[link(next, 0)][..],
        &[link(next, QUEUE_SIZE)],
        &[link(write | next, 1), link(0, 0)],
        &[Descriptor::new(MEMORY - 1, 2, 0, 0)],
        &[Descriptor::new(u64::MAX, 2, 0, 0)],
        &[Descriptor::new(ring(0), 16, indirect, 0)],
    ] {
        driver.offer_descriptors(0, chain);
        driver.settle();
        assert!(
            driver.needs_reset() && driver.used(0).is_empty(),
            "{chain:?}"
        );
        assert_ne!(driver.interrupts() & VIRTIO_MMIO_INT_CONFIG, 0);
        driver.restart();
    }
    assert_eq!(round(&mut driver), VIRTIO_MMIO_INT_VRING);
}

#[test]
fn features_that_were_not_offered_are_refused() {
    let driver = Driver::start(Echo::default(), 1);
    assert_eq!(
        driver.get(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_FEATURES_OK,
        0
    );
}

#[test]
fn a_reason_shows_until_it_is_acknowledged_and_a_later_one_is_not_lost() {
    let mut driver = Driver::start(Echo::default(), 0);
    let raise = |driver: &mut Driver<Echo>| {
        driver.offer(0, &[(BUFFERS, 1, false)]);
        driver.settle();
    };
    raise(&mut driver);
    let status = [(); 2].map(|()| driver.get(VIRTIO_MMIO_INTERRUPT_STATUS));
    assert_eq!(status, [VIRTIO_MMIO_INT_VRING; 2]);
    raise(&mut driver);
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
    assert_eq!(driver.interrupts(), VIRTIO_MMIO_INT_VRING);
    assert_eq!(driver.interrupts(), 0);
}

#[test]
fn the_driver_is_interrupted_only_when_it_has_asked() {
    let mut driver = Driver::start(Echo::default(), 0);
    driver.put(ring(0) + AVAILABLE, &[VRING_AVAIL_F_NO_INTERRUPT as u8]);
    assert_eq!(round(&mut driver), 0);

    let mut driver = Driver::start(Echo::default(), EVENT_IDX);
    let size = u64::from(QUEUE_SIZE);
    driver.put(ring(0) + AVAILABLE + 4 + 2 * size, &[2]);
    assert_eq!(
        [(); 4].map(|()| round(&mut driver)),
        [0, 0, VIRTIO_MMIO_INT_VRING, 0]
    );
    // The device in turn asks to hear of the next buffer.
    assert_eq!(driver.bytes(ring(0) + USED + 4 + 8 * size, 2), [4, 0]);
}
