//! When NMI passthrough is active.

/// When a guest's PMIs reach it without an exit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub enum Policy {
    /// Passthrough is on whenever KVM can allow it. The guest needs no changes.
    #[default]
    Always,
    /// Passthrough is on only while the guest asks for it, with a [`Guard`](crate::Guard) or
    /// directly with a [hypercall](crate::hypercall).
    OnDemand,
}
