//! How KVM helps a vCPU that waits for another.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};

/// The mitigations for vCPUs that spin while they share host CPUs. By default all are off, and any
/// needs the kernel series `spin-boost`.
///
/// It parses from a list of its fields' names, such as `ipi,relaxed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct SpinBoost {
    /// A vCPU that spins yields first to those that have yet to take its IPIs.
    pub ipi: bool,
    /// It passes over a vCPU in user mode only once.
    pub relaxed: bool,
    /// It gives some of its claim to CPU time to the vCPU that it yields to.
    pub deboost: bool,
}

impl FromStr for SpinBoost {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut boost = Self::default();
        for name in text.split(',').map(str::trim) {
            match name {
                "ipi" => boost.ipi = true,
                "relaxed" => boost.relaxed = true,
                "deboost" => boost.deboost = true,
                _ => return invalid("expected a list of ipi, relaxed and deboost".into()),
            }
        }
        Ok(boost)
    }
}
