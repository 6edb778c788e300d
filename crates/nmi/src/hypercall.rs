//! The guest's hypercalls: `VMCALL` with the number in RAX, and the result in RAX.

/// Switches on-demand passthrough on for the whole VM, from any ring. Returns 0.
pub const START: u64 = 13;
/// Switches on-demand passthrough off for the whole VM, from any ring. Returns 0.
pub const STOP: u64 = 14;
/// Hands the host an NMI that the guest cannot explain, from ring 0 only. Returns 1 if one of the
/// host's handlers had work, else 0.
pub const UNKNOWN_NMI: u64 = 15;
/// The bit of CPUID leaf 0x4000_0001's EAX by which a VMM offers [`UNKNOWN_NMI`].
pub const FEATURE_UNKNOWN_NMI: u32 = 30;
