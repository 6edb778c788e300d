//! Plays the guest, for tests and fuzzers.

#![allow(clippy::cast_possible_truncation, clippy::unwrap_used)]

use std::time::Duration;

use super::BalloonDevice;
use crate::config::Balloon;
use crate::devices::virtio::Device;
use crate::devices::virtio::driver::{BUFFERS, Driver, Script};

pub(super) const MEMORY_MIB: u32 = 64;

/// A device with every feature, and a driver that accepts those among `features`.
pub(super) fn start(features: u64) -> Driver<BalloonDevice> {
    let settings = Balloon {
        target_mib: 1,
        deflate_on_oom: true,
        statistics_interval: Some(Duration::from_secs(3600)),
        free_page_reporting: true,
    };
    let device = BalloonDevice::new(settings, MEMORY_MIB.into());
    let features = features & device.features();
    Driver::start(device, features)
}

/// Whatever the driver does, the device comes to rest, and the target stays the host's.
pub fn exercise(input: &[u8]) {
    let mut script = Script(input);
    let mut driver = start(!script.below(64));
    let mut target = 1;
    while !script.is_over() {
        match script.below(8) {
            0 | 1 => driver.abuse(&mut script),
            2 => {
                let size = script.number() as u32;
                let resized = driver.core.update(|device| device.resize(size));
                assert_eq!(resized.is_ok(), size <= MEMORY_MIB);
                target = resized.map_or(target, |()| size);
            }
            3 => {
                let interval = Duration::from_secs(script.number());
                _ = driver
                    .core
                    .update(|device| device.set_statistics_interval(interval));
            }
            _ => {
                let words = (0..script.below(6)).map(|_| (script.number() as u32).to_le_bytes());
                driver.put(BUFFERS, Vec::from_iter(words).as_flattened());
                let address = BUFFERS + script.number() % 0x2_0000 * script.below(2);
                let buffer = (
                    address,
                    script.number() as u32 % 30_000,
                    script.below(4) == 3,
                );
                driver.offer(script.below(4) as usize, &[buffer]);
            }
        }
        driver.settle();
        let statistics = driver.core.inspect(BalloonDevice::statistics).unwrap();
        assert_eq!(statistics.target_pages, target * 256);
    }
}
