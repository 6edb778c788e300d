//! Runs one of the host's programs in the guest.
//!
//! The program's files travel in the initramfs, at the paths that they have on the host, so that
//! a profile made in the guest names files that exist on the host. The rest goes over vsock.

mod archive;
mod bundle;
mod job;
pub(crate) mod libraries;
mod root_disk;
pub(crate) mod session;
pub(crate) mod shebang;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitStatus;

pub use job::Job;
pub use session::Session;

use crate::Error;

/// A tmpfs would refuse to hold more than half of the memory.
pub const KERNEL_ARGUMENTS: &str = "rdinit=/.tallyvm-agent rootfstype=ramfs";
const AGENT_PATH: &str = "/.tallyvm-agent";

/// A program of the host's, to be copied into the guest and run there as root.
///
/// Its shared libraries and its interpreter come with it. Its working directory has the same path
/// as the caller's, and holds only what was copied in.
///
/// With a root [`Drive`](crate::Drive), that disk is its `/`, and all that was copied in is under
/// `/dev/host`. If the disk has a program of this name, that one runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Program {
    name: OsString,
    arguments: Vec<OsString>,
    files: Vec<PathBuf>,
    outputs: Vec<PathBuf>,
    merge_stderr: bool,
}

/// How a program ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// Its exit code, or the signal that killed it.
    pub status: ExitStatus,
    /// An error for each output file that the guest did not have.
    pub missing_outputs: Vec<Error>,
}

impl Program {
    /// Names the program: a path, a name on `PATH`, or the name of a [`file`](Self::file).
    pub fn new(name: impl Into<OsString>) -> Self {
        Self {
            name: name.into(),
            arguments: Vec::new(),
            files: Vec::new(),
            outputs: Vec::new(),
            merge_stderr: false,
        }
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Copies a file into the working directory. A program comes with all that it needs to run.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// Copies a file back to `path` afterwards: the guest's file at that path, or else the file of
    /// that name in its working directory.
    pub fn output(mut self, path: impl Into<PathBuf>) -> Self {
        self.outputs.push(path.into());
        self
    }

    /// Sends standard error to standard output, as `2>&1` does, which keeps their order.
    pub fn merge_stderr(mut self, merge: bool) -> Self {
        self.merge_stderr = merge;
        self
    }
}

fn cannot_run(program: impl Into<PathBuf>, problem: impl Into<String>) -> Error {
    Error::ProgramCannotRun {
        program: program.into(),
        problem: problem.into(),
    }
}
