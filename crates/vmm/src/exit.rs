//! How a machine ends.

use std::fmt;

/// Why a machine ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// The guest powered off. A bare payload does so by writing the byte 0x34 to port 0x600.
    PowerOff,
    /// The guest asked for a reboot.
    Reboot,
    /// The guest's Linux panicked.
    Panic,
    /// A vCPU met an exception that the guest could not handle.
    TripleFault,
    /// [`Vm::stop`](crate::Vm::stop) was called.
    Stopped,
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::PowerOff => "the guest powered off",
            Self::Reboot => "the guest rebooted",
            Self::Panic => "the guest's kernel panicked",
            Self::TripleFault => "the guest crashed with a triple fault",
            Self::Stopped => "the guest was stopped",
        })
    }
}
