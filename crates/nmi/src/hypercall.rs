//! The guest's hypercalls: `VMCALL` with the number in RAX, and the result in RAX.

/// Turns on-demand passthrough on for the whole VM, from user or kernel mode. Returns 0.
pub const START: u64 = 13;
/// Turns on-demand passthrough off for the whole VM, from user or kernel mode. Returns 0.
pub const STOP: u64 = 14;
/// Tells the host of an NMI that none of the guest's handlers claimed, since it may have been meant
/// for the host. Only the guest's kernel may call it. Returns 1 if one of the host's handlers
/// claimed the NMI, and 0 otherwise.
pub const UNKNOWN_NMI: u64 = 15;
/// The bit of CPUID leaf 0x4000_0001's EAX by which a VMM offers [`UNKNOWN_NMI`].
pub const FEATURE_UNKNOWN_NMI: u32 = 30;
