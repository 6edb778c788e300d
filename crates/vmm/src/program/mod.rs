//! Gets the host's programs and files into a guest.
//!
//! They travel in the initramfs, at the paths that they have on the host, so that a profile made in
//! the guest names files that exist on the host.

mod archive;
mod bundle;
pub(crate) mod libraries;
pub(crate) mod modules;
mod resolver;
mod root_disk;
mod setup;
pub(crate) mod shebang;

use std::path::{Path, PathBuf};

pub use archive::Archive;
pub use modules::InstalledKernel;
pub use setup::Contents;
pub use tallyvm_protocol::Frames;

use crate::Error;

const AGENT_PATH: &str = "/.tallyvm-agent";

/// A ramfs can be given more files than a tmpfs, but it panics the guest when it is full.
pub fn kernel_arguments(files_fit_in_tmpfs: bool) -> String {
    let root = if files_fit_in_tmpfs { "tmpfs" } else { "ramfs" };
    format!("rdinit={AGENT_PATH} rootfstype={root}")
}

pub fn cannot_run(program: impl Into<PathBuf>, problem: impl Into<String>) -> Error {
    Error::ProgramCannotRun {
        program: program.into(),
        problem: problem.into(),
    }
}

pub fn is_named_like_perf(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split(['.', '_', '-']).next() == Some("perf")
}
