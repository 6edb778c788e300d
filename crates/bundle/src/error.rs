//! The errors of this crate.

use std::io;
use std::path::{Path, PathBuf};

/// The result of this crate's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason why something cannot be put into a guest.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The request cannot be met, as when two files would have the same path in the guest.
    #[error("{0}")]
    Invalid(String),

    /// A file on the host cannot be read.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        action: &'static str,
        path: PathBuf,
        #[source]
        cause: io::Error,
    },

    /// An operation failed that concerns no particular file.
    #[error("cannot {action}: {cause}")]
    System {
        action: &'static str,
        #[source]
        cause: io::Error,
    },

    /// The program does not exist on the host.
    #[error("{}: program not found; give its path, or a name on PATH", .0.display())]
    ProgramNotFound(PathBuf),

    /// The program exists but could not run, as when one of its libraries is missing.
    #[error("cannot run {}: {problem}", program.display())]
    ProgramCannotRun { program: PathBuf, problem: String },
}

/// Adds to an I/O error the action that failed.
pub trait Context<T> {
    fn context(self, action: &'static str) -> Result<T>;
    fn file_context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System { action, cause })
    }

    fn file_context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::File {
            action,
            path: path.into(),
            cause,
        })
    }
}
