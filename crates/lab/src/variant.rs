//! The patches and configuration of each of the lab's kernels.

use std::fs;

use anyhow::Result;

use crate::checkout::checkout;
use crate::series::Series;

/// Which patches a kernel has, and how KVM is linked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Variant {
    /// No patches. This is also the guests' kernel.
    Stock,
    /// With `kernel-patches/`.
    Patched,
    /// With `kernel-patches/` and the lab's test switches.
    Switchable,
    /// With `kernel-patches/`, and KVM as modules.
    Modules,
    /// As [`Self::Switchable`], with lockdep and other debug checks.
    Debug,
}

impl Variant {
    pub(crate) fn series(self) -> Result<Series> {
        let directories: &[&str] = match self {
            Self::Stock => &[],
            Self::Patched | Self::Modules => &["kernel-patches"],
            Self::Switchable | Self::Debug => &["kernel-patches", "crates/lab/kernel-test-patches"],
        };
        Series::read(
            directories
                .iter()
                .map(|directory| checkout().join(directory)),
        )
    }

    pub(crate) fn config(self) -> Result<String> {
        let read =
            |name| fs::read_to_string(checkout().join("crates/lab/kernel-config").join(name));
        Ok(match self {
            Self::Modules => read("lab.config")? + "\n" + &read("modules.config")?,
            Self::Debug => read("lab.config")? + "\n" + &read("debug.config")?,
            _ => read("lab.config")?,
        })
    }

    pub(crate) fn targets(self) -> &'static [&'static str] {
        match self {
            Self::Stock => &["bzImage"],
            Self::Patched | Self::Switchable | Self::Debug => &["vmlinux"],
            Self::Modules => &["vmlinux", "modules"],
        }
    }
}
