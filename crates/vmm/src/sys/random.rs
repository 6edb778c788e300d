//! The host's randomness.

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Context, Result};

/// Linux never gives fewer than it was asked for, up to 256.
pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .context("get random bytes")?;
    Ok(bytes)
}
