//! Limits on a device's throughput.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Limits on a device's throughput. Work over a limit waits; none is dropped. By default there
/// are none.
///
/// ```
/// # use {std::time::Duration, tallyvm::{RateLimit, TokenBucket}};
/// let mut limit = RateLimit::default();
/// limit.bytes = Some(TokenBucket::new(10 << 20, Duration::from_secs(1)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct RateLimit {
    /// Limits bytes. Each byte takes one token.
    pub bytes: Option<TokenBucket>,
    /// Limits operations. Each request or packet takes one token.
    pub operations: Option<TokenBucket>,
}

/// A bucket that starts full and refills steadily. With a zero size or time it limits nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct TokenBucket {
    /// The tokens that it holds. A larger request waits for a full bucket, and later requests then
    /// wait for the rest of its tokens.
    pub size: u64,
    /// How long it takes to fill from empty.
    pub refill_time: Duration,
    /// Extra tokens, which are spent first and never come back.
    pub one_time_burst: u64,
}

impl RateLimit {
    /// Takes each bucket that `change` has.
    pub(crate) fn update(&mut self, change: Self) {
        self.bytes = change.bytes.or(self.bytes);
        self.operations = change.operations.or(self.operations);
    }
}

impl TokenBucket {
    /// Allows `size` tokens every `refill_time`, with no extra burst.
    pub fn new(size: u64, refill_time: Duration) -> Self {
        Self {
            size,
            refill_time,
            one_time_burst: 0,
        }
    }
}
