//! What KVM does with an instruction that does not belong in its emulator.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};

/// Limits KVM's instruction emulator to what belongs in each context. It needs the kernel series
/// `emulator-filter`. [`Vm::emulator_refusals`](crate::Vm::emulator_refusals) lists what it has met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub enum EmulatorFilter {
    /// KVM emulates all that it can.
    #[default]
    Off,
    /// It still does, but reports what it would have refused.
    Count,
    /// It refuses. That ends the machine if its kernel made the access, and otherwise the guest
    /// takes an invalid-opcode fault.
    Enforce,
}

impl FromStr for EmulatorFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "off" => Ok(Self::Off),
            "count" => Ok(Self::Count),
            "enforce" => Ok(Self::Enforce),
            _ => invalid("expected count, enforce or off".into()),
        }
    }
}
