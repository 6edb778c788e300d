//! What the cache tells its caller.

use std::path::PathBuf;
use std::time::SystemTime;

/// A container image that is ready to run: a disk with its files, and its settings.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Image {
    /// The absolute path of an EROFS file system with the image's files. It belongs to the cache,
    /// and must only be read. Its size is a multiple of 4096 bytes.
    pub disk: PathBuf,
    /// The digest of the image's configuration, such as `sha256:1f2e…`, which identifies the image
    /// wherever it came from.
    pub id: String,
    /// The program to run and its first arguments. It may be empty.
    pub entrypoint: Vec<String>,
    /// The default arguments after the entrypoint. Without an entrypoint, the first is the program.
    pub command: Vec<String>,
    /// The names and values of environment variables, in the image's order.
    pub environment: Vec<(String, String)>,
    /// The user to run as, in the form `USER` or `USER:GROUP`. Each is a number, or a name in the
    /// image's own `/etc/passwd` or `/etc/group`.
    pub user: Option<String>,
    /// The absolute path of the directory to start in. The disk need not have it.
    pub working_directory: Option<PathBuf>,
}

/// An image in the cache.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The same as [`Image::id`].
    pub id: String,
    /// The registry names and paths that last stood for this image, sorted. There may be none.
    pub names: Vec<String>,
    /// The bytes that the image's disk takes in the cache.
    pub size: u64,
    /// When the image was last asked for.
    pub last_used: SystemTime,
}

/// How much of an image's layers has been read, in bytes as the source stores them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes read so far. It never falls, and never exceeds `total`.
    pub done: u64,
    /// The size of all layers.
    pub total: u64,
}
