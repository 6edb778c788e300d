//! The size of a PMU.

/// How many counters a guest gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// General-purpose counters.
    pub general: u8,
    /// Fixed-function counters.
    pub fixed: u8,
}
