#![allow(clippy::cast_possible_truncation)]

use std::collections::BTreeSet;

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_INT_CONFIG};

use super::exercise::{MEMORY_MIB, exercise, start};
use super::*;
use crate::devices::virtio::driver::{BUFFERS, Driver, for_each_seed};

const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const STATISTICS: usize = 2;
/// The pages that tests fill, up to the end of memory.
const FILLED: std::ops::Range<u32> = 128..256;

fn fill(driver: &Driver<BalloonDevice>) {
    driver.put(u64::from(FILLED.start) << 12, &vec![1; FILLED.len() << 12]);
}

fn released(driver: &Driver<BalloonDevice>) -> BTreeSet<u32> {
    let is_released = |&page: &u32| driver.bytes(u64::from(page) << 12, 1) == [0];
    FILLED.filter(is_released).collect()
}

fn send(driver: &mut Driver<BalloonDevice>, queue: usize, bytes: &[u8]) -> u16 {
    driver.put(BUFFERS, bytes);
    let head = driver.offer(queue, &[(BUFFERS, bytes.len() as u32, false)]);
    driver.settle();
    head
}

fn statistics(driver: &Driver<BalloonDevice>) -> BalloonStatistics {
    driver.core.inspect(BalloonDevice::statistics).unwrap()
}

#[test]
fn exactly_the_listed_pages_are_released() {
    for seed in 0..100 {
        let mut driver = start(0);
        let mut random = fastrand::Rng::with_seed(seed);
        fill(&driver);
        // Some lie past the end of memory, and some are repeated.
        let mut pages = Vec::from_iter((0..random.usize(..300)).map(|_| random.u32(128..300)));
        pages.push(u32::MAX);
        let list = Vec::from_iter(pages.iter().flat_map(|page| page.to_le_bytes()));

        let head = send(&mut driver, DEFLATE, &list);
        assert_eq!(driver.used(DEFLATE), [(head, 0)]);
        assert_eq!(released(&driver), BTreeSet::new());
        let head = send(&mut driver, INFLATE, &list);
        assert_eq!(driver.used(INFLATE), [(head, 0)]);
        pages.retain(|page| FILLED.contains(page));
        assert_eq!(released(&driver), BTreeSet::from_iter(pages), "seed {seed}");
    }
}

#[test]
fn only_whole_reported_pages_are_released() {
    for (features, queue) in [(!0, 3), (1 << FEATURE_REPORTING, 2)] {
        let mut driver = start(features);
        fill(&driver);
        let report = [
            (130 << 12, 2 << 12, true),
            ((140 << 12) + 1, 2 << 12, true),
            (150 << 12, 4095, true),
        ];
        let head = driver.offer(queue, &report);
        driver.settle();
        assert_eq!(driver.used(queue), [(head, 0)]);
        assert_eq!(released(&driver), [130, 131, 141].into());
    }
}

#[test]
fn the_host_sets_the_target_and_the_guest_says_what_it_has_given() {
    let driver = start(!0);
    let resize = |size| driver.core.update(|device| device.resize(size));
    resize(3).unwrap();
    assert_eq!(driver.interrupts(), VIRTIO_MMIO_INT_CONFIG);
    let refusal = resize(MEMORY_MIB + 1).unwrap_err().to_string();
    assert!(refusal.contains("at most 64 MiB"), "{refusal}");

    driver.set(VIRTIO_MMIO_CONFIG, 0);
    driver.set(VIRTIO_MMIO_CONFIG + 4, 600);
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), 768);
    let expected = BalloonStatistics {
        target_pages: 768,
        actual_pages: 600,
        target_mib: 3,
        actual_mib: 2,
        guest: [].into(),
    };
    assert_eq!(statistics(&driver), expected);
}

#[test]
fn figures_are_asked_for_when_they_are_due() {
    let entry = |tag: u16, value: u64| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
    let mut driver = start(!0);
    let list = [entry(4, 5000), entry(99, 1), entry(15, 7), vec![5, 0, 1]];
    let head = send(&mut driver, STATISTICS, &list.concat());
    let expected = [("free_memory", 5000), ("direct_reclaim", 7)];
    assert_eq!(statistics(&driver).guest, expected.into());
    let soonest = Instant::now() + Duration::from_secs(3000);
    assert!(matches!(driver.settle(), Next::At(due) if due > soonest));
    assert_eq!(driver.used(STATISTICS), []);

    let interval = Duration::from_secs(1000);
    let changed = driver
        .core
        .update(|device| device.set_statistics_interval(interval));
    changed.unwrap();
    assert_eq!(driver.settle(), Next::Idle);
    assert_eq!(driver.used(STATISTICS), [(head, 0)]);
    send(&mut driver, STATISTICS, &entry(4, 6000));
    assert_eq!(statistics(&driver).guest["free_memory"], 6000);
    assert!(matches!(driver.settle(), Next::At(due) if due < soonest));

    send(&mut driver, STATISTICS, &entry(4, 7000));
    assert!(driver.needs_reset());
}

#[test]
fn statistics_cannot_be_switched_on_or_off_later() {
    let mut without = BalloonDevice::new(Balloon::default(), 64);
    assert_eq!((without.features(), without.queue_count()), (0, 2));
    without.statistics().unwrap_err();
    without
        .set_statistics_interval(Duration::from_secs(1))
        .unwrap_err();
    let switch_off = |device: &mut BalloonDevice| device.set_statistics_interval(Duration::ZERO);
    start(!0).core.update(switch_off).unwrap_err();
}

#[test]
fn the_device_comes_to_rest_whatever_the_driver_does() {
    for_each_seed(200, exercise);
}
