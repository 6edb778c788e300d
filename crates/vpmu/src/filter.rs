//! Which events a guest may count.

use crate::Event;

/// Which events a guest can count. It can program the others too, but they stay at zero.
///
/// Naming an event also covers its other encodings and the fixed counter that counts it. The filter
/// ignores the counter mask, invert and edge bits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub enum Filter {
    /// The guest can count only these events.
    Allow(Vec<Event>),
    /// The guest can count all events except these. Denying one of perf's generic events also
    /// denies its variants, which are the other unit masks of its event select. For example,
    /// denying `branches` also denies taken branches.
    Deny(Vec<Event>),
}

impl Filter {
    /// The most entries that KVM accepts in a filter. A raw code needs at most one entry, and a
    /// name at most ten.
    pub const MAX_ENTRIES: usize = 300;
}
