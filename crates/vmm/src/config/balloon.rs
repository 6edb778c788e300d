//! The balloon's settings.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};

/// Firecracker's limit.
const LONGEST_INTERVAL: Duration = Duration::from_secs(u16::MAX as u64);

/// A device through which the guest gives memory back to the host, if it is willing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Balloon {
    /// How much of its memory the guest is asked to give up.
    pub target_mib: u32,
    /// Whether the guest may take memory back from the balloon when it would otherwise run out.
    pub deflate_on_oom: bool,
    /// How often the guest is asked for its memory statistics. With `None` it is never asked.
    pub statistics_interval: Option<Duration>,
    /// Whether the guest also reports large free blocks by itself, so that the host can reclaim
    /// them.
    pub free_page_reporting: bool,
}

impl Balloon {
    /// Checks the values for a guest of this size, as
    /// [`ConfigBuilder::build`](crate::ConfigBuilder::build) does.
    pub fn check(&self, memory_mib: u64) -> Result<()> {
        if u64::from(self.target_mib) > memory_mib {
            return invalid(format!(
                "a balloon of {} MiB is larger than the guest's memory; ask for at most \
                 {memory_mib} MiB",
                self.target_mib
            ));
        }
        if let Some(interval) = self.statistics_interval
            && (interval.is_zero() || interval > LONGEST_INTERVAL)
        {
            return invalid(format!(
                "the balloon's statistics cannot come every {interval:?}; give an interval above \
                 zero and up to {LONGEST_INTERVAL:?}"
            ));
        }
        Ok(())
    }
}
