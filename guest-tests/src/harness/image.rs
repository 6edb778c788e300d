//! The further kernels that a test can boot.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tallyvm_lab::{Lab, Variant};

/// A kernel image that a test can ask for with [`Host::image`](super::Host::image), besides `TALLYVM_KERNEL`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Image {
    /// The lab's guest kernel as a bzImage.
    BzImage,
    /// Debian's own kernel for virtual machines, a bzImage.
    Debian,
    /// The same with its modules, as a tar archive to unpack at the root.
    DebianInstalled,
    /// The lab's kernel with our series, an ELF file. As a guest it tells its host of unknown NMIs.
    Patched,
}

impl Image {
    pub(super) fn get(self, lab: &Lab) -> Result<PathBuf> {
        match self {
            Self::BzImage => Ok(lab.kernel(Variant::Stock)?.bzimage()),
            Self::Debian => lab.debian_kernel(),
            Self::DebianInstalled => lab.debian_kernel_installed(),
            Self::Patched => Ok(lab.kernel(Variant::Patched)?.vmlinux()),
        }
    }
}
