use std::collections::BTreeSet;

use super::exercise::{exercise, start};
use super::*;
use crate::devices::virtio::driver::{BUFFERS, for_each_seed};

#[test]
fn a_request_is_filled_up_to_the_limit_with_bytes_that_never_repeat() {
    let mut driver = start(1 << 20);
    let second = BUFFERS + 0x2000;
    let head = driver.offer(0, &[(BUFFERS, 4096, true), (second, 1 << 19, true)]);
    assert_eq!(driver.settle(), Next::Idle);
    assert_eq!(driver.used(0), [(head, 64 << 10)]);
    let given = [driver.bytes(BUFFERS, 4096), driver.bytes(second, 60 << 10)].concat();
    assert_eq!(BTreeSet::from_iter(given.chunks(16)).len(), 4096);
    for untouched in [BUFFERS + 4096, second + (60 << 10)] {
        assert_eq!(driver.bytes(untouched, 4096), [0; 4096]);
    }
}

#[test]
fn a_request_past_the_rate_limit_waits_even_across_a_reset() {
    let mut driver = start(100);
    let heads = [(); 2].map(|()| driver.offer(0, &[(BUFFERS, 64, true)]));
    assert!(matches!(driver.settle(), Next::At(_)));
    assert_eq!(driver.used(0), [(heads[0], 64)]);
    driver.restart();
    driver.offer(0, &[(BUFFERS, 64, true)]);
    assert!(matches!(driver.settle(), Next::At(_)));
    assert_eq!(driver.used(0), []);
}

#[test]
fn the_device_stays_within_its_bounds_whatever_the_driver_does() {
    for_each_seed(100, exercise);
}
