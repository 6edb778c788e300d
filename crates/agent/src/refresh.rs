//! Reseeds the kernel's random number generator and sets the clock.
//!
//! Without this, all clones of a snapshot would have the same random numbers and a stale time.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};

use tallyvm_protocol::SEED_SIZE;

use crate::ffi::{self, CLOCK_REALTIME, RNDADDENTROPY, RNDRESEEDCRNG, timespec};
use crate::sys::{check, context};

const NANOSECONDS_PER_SECOND: u64 = 1_000_000_000;

/// A `struct rand_pool_info`.
#[repr(C)]
struct RandPoolInfo {
    bits: c_int,
    size: c_int,
    seed: [u8; SEED_SIZE],
}

/// Remembers the host's last seed. A different seed means that this is a new machine.
#[derive(Default)]
pub struct Refresher {
    last_seed: Mutex<[u8; SEED_SIZE]>,
}

impl Refresher {
    /// Applies the payload of a `Refresh` frame, unless its seed has been applied already.
    pub fn refresh(&self, payload: &[u8]) -> io::Result<()> {
        let (&seed, time) = payload
            .split_first_chunk()
            .ok_or(io::ErrorKind::InvalidData)?;
        let time = u64::from_le_bytes(time.try_into().map_err(io::Error::other)?);
        let mut last_seed = self
            .last_seed
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if *last_seed != seed {
            reseed(seed).map_err(context("cannot seed /dev/urandom"))?;
            let time = timespec {
                tv_sec: time / NANOSECONDS_PER_SECOND,
                tv_nsec: time % NANOSECONDS_PER_SECOND,
            };
            // This may fail: Linux refuses a time before its own boot, which a host without a clock
            // would send.
            ffi::clock_settime(CLOCK_REALTIME, &time);
            *last_seed = seed;
        }
        Ok(())
    }
}

fn reseed(seed: [u8; SEED_SIZE]) -> io::Result<()> {
    let device = File::open("/dev/urandom")?;
    let size = c_int::try_from(SEED_SIZE).map_err(io::Error::other)?;
    let entropy = RandPoolInfo {
        bits: 8 * size,
        size,
        seed,
    };
    // SAFETY: the kernel reads two integers and then `size` bytes, and `entropy` holds them all.
    check(unsafe { ffi::ioctl(device.as_raw_fd(), RNDADDENTROPY, &entropy) })?;
    // SAFETY: this request ignores its argument.
    check(unsafe { ffi::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) })?;
    Ok(())
}
