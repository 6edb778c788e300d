//! The result of counting an event.

use std::time::Duration;

/// The result of counting one event. `task-clock` and `cpu-clock` count nanoseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// The event's name, spelt as it was given.
    pub event: String,
    /// The counter's value, without scaling.
    pub value: u64,
    /// How long the program ran. perf calls this `time_enabled`.
    pub enabled: Duration,
    /// How long the event was on a counter. perf calls this `time_running`. It is less than
    /// `enabled` when there are more events than counters, because the kernel then multiplexes them.
    pub running: Duration,
}

impl Count {
    /// Returns whether the event was on a counter for the whole run.
    pub fn is_exact(&self) -> bool {
        self.running >= self.enabled
    }

    /// Returns the value, scaled up to the whole run if the event was multiplexed.
    ///
    /// Returns `None` if the event was never on a counter, or if the scaled value is too large.
    pub fn estimate(&self) -> Option<u64> {
        if self.is_exact() {
            return Some(self.value);
        }
        let scaled = u128::from(self.value).checked_mul(self.enabled.as_nanos())?;
        scaled.checked_div(self.running.as_nanos())?.try_into().ok()
    }
}
