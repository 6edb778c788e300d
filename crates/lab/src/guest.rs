//! The kernel that tallyvm boots on a simulated host, unless its command names another.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::tool::Tool;
use crate::{Kernel, Lab, Variant};

/// The guests' kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Guest {
    /// The lab's small kernel, named by TALLYVM_KERNEL
    Stock,
    /// The same with our series
    Patched,
    /// Debian's kernel, installed with its modules; TALLYVM_KERNEL is unset
    Debian,
}

/// Where the files of a [`Guest`] are on this machine.
pub enum GuestFiles {
    /// One of the lab's own kernels.
    Built(Kernel),
    /// The directory that becomes `/lib/modules`.
    Installed(PathBuf),
}

impl GuestFiles {
    /// The kernel's `System.map`. Debian ships that only with a gigabyte of debug information.
    pub fn symbols(&self) -> Option<PathBuf> {
        match self {
            Self::Built(kernel) => Some(kernel.symbols()),
            Self::Installed(_) => None,
        }
    }
}

impl Lab {
    pub(crate) fn guest_files(&self, guest: Guest) -> Result<GuestFiles> {
        Ok(match guest {
            Guest::Stock => GuestFiles::Built(self.kernel(Variant::Stock)?),
            Guest::Patched => GuestFiles::Built(self.kernel(Variant::Patched)?),
            Guest::Debian => GuestFiles::Installed(self.debian_modules()?),
        })
    }

    fn debian_modules(&self) -> Result<PathBuf> {
        let archive = self.debian_kernel_installed()?;
        let key = self.archive(archive.clone())?.key;
        let root = self.cache.entry("debian-kernel", &key, |root| {
            let mut tar = Command::new("tar");
            tar.args(["--extract", "--force-local", "--no-same-owner", "--file"]);
            tar.arg(archive).current_dir(root).run().map(drop)
        })?;
        Ok(root.join("lib/modules"))
    }
}
