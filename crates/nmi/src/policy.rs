//! When a guest's PMIs skip the exit.

/// When a guest's PMIs reach it without an exit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub enum Policy {
    /// Whenever KVM can allow it. The guest needs no changes.
    #[default]
    Always,
    /// Only while the guest asks for it, with a [`Guard`](crate::Guard) or a bare
    /// [hypercall](crate::hypercall).
    OnDemand,
}
