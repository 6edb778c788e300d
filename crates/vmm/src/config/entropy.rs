//! The entropy device's settings.

use serde::{Deserialize, Serialize};

use super::RateLimit;

/// A source of the host's random bytes. Linux seeds itself from it, and shows it as `/dev/hwrng`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Entropy {
    /// Limits bytes and requests. By default there is no limit.
    pub limit: RateLimit,
}
