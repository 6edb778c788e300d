//! Plays the guest, for tests and fuzzers.

#![allow(clippy::cast_possible_truncation)]

use std::time::Duration;

use super::{EntropyDevice, MAX_REQUEST};
use crate::config::{Entropy, TokenBucket};
use crate::devices::virtio::driver::{BUFFERS, Driver, Script};

/// A device that gives so many bytes in a year.
pub(super) fn start(allowance: u64) -> Driver<EntropyDevice> {
    let mut settings = Entropy::default();
    settings.limit.bytes = Some(TokenBucket::new(allowance, Duration::from_hours(365 * 24)));
    Driver::start(EntropyDevice::new(&settings), 0)
}

/// Whatever the driver does, the device comes to rest, and gives no more than it may.
pub fn exercise(input: &[u8]) {
    let mut script = Script(input);
    let allowance = (2 + script.below(100)) * MAX_REQUEST as u64;
    let mut driver = start(allowance);
    while !script.is_over() {
        if script.below(3) == 0 {
            driver.abuse(&mut script);
        } else {
            let pieces = (0..=script.below(3)).map(|_| {
                let address = BUFFERS + script.below(0xffff);
                let length = script.number() % 90_000;
                (address, length as u32, script.below(8) > 0)
            });
            driver.offer(0, &Vec::from_iter(pieces));
        }
        driver.settle();
        let given = driver.core.inspect(|device| device.statistics);
        assert!(given.bytes <= (given.requests * MAX_REQUEST as u64).min(allowance + 100));
    }
}
