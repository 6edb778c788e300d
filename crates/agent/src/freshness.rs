//! Gives each machine, and so each clone of a snapshot, its own randomness and the time.

use std::ffi::{c_int, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};

use crate::protocol::SEED_SIZE;
use crate::sys::{because, check, ioctl};

const RNDADDENTROPY: c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: c_ulong = 0x5207;
const CLOCK_REALTIME: c_int = 0;
const NANOSECONDS: u64 = 1_000_000_000;

/// A `struct rand_pool_info`.
#[repr(C)]
struct Entropy {
    bits: c_int,
    size: c_int,
    seed: [u8; SEED_SIZE],
}

// SAFETY: this is the C library's signature, and a `struct timespec` is two 64-bit words.
unsafe extern "C" {
    safe fn clock_settime(clock: c_int, time: &[u64; 2]) -> c_int;
}

/// The last seed.
#[derive(Default)]
pub struct Freshness(Mutex<[u8; SEED_SIZE]>);

impl Freshness {
    pub fn refresh(&self, payload: &[u8]) -> io::Result<()> {
        let (&seed, time) = (payload.split_first_chunk()).ok_or(io::ErrorKind::InvalidData)?;
        let time = u64::from_le_bytes(time.try_into().map_err(io::Error::other)?);
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if *last != seed {
            reseed(seed).map_err(because("cannot seed /dev/urandom"))?;
            // Linux refuses a time before its own boot, as a host without a clock would give.
            clock_settime(CLOCK_REALTIME, &[time / NANOSECONDS, time % NANOSECONDS]);
            *last = seed;
        }
        Ok(())
    }
}

fn reseed(seed: [u8; SEED_SIZE]) -> io::Result<()> {
    let (device, size) = (File::open("/dev/urandom")?, 32);
    let entropy = Entropy {
        bits: 8 * size,
        size,
        seed,
    };
    // SAFETY: the first request reads as many bytes as `entropy` announces, and the second none.
    unsafe {
        check(ioctl(device.as_raw_fd(), RNDADDENTROPY, &entropy))?;
        check(ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0)).map(drop)
    }
}
