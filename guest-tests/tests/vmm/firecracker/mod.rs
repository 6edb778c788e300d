//! The command in Firecracker's place, with a guest that boots.

mod after_boot;
#[path = "../../../../crates/vmm/tests/firecracker/client.rs"]
pub mod client;
mod host_disks;
mod sdk;

use std::time::{Duration, Instant};
use std::{fs, thread};

const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < PATIENCE,
            "{:?}",
            fs::read_to_string("log")
        );
        thread::sleep(Duration::from_millis(10));
    }
}
