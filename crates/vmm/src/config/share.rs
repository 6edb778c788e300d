//! A shared directory's settings.

use std::path::{Path, PathBuf};

/// A directory of the host's that the guest sees live, through virtio-fs.
///
/// Each is served by a `virtiofsd` process in a sandbox of its own, which starts and ends with the
/// machine. A machine that has one cannot take snapshots.
///
/// ```no_run
/// # use tallyvm::{Config, Share};
/// let mut data = Share::new("data");
/// data.guest_path = Some("/data".into());
/// data.read_only = true;
/// let config = Config::builder("vmlinux").share(data).program("ls").build()?;
/// # Ok::<(), tallyvm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The host's directory. The guest can reach nothing outside it.
    pub directory: PathBuf,
    /// Where the guest sees it, which by default is where the host does. `/` makes it the root.
    pub guest_path: Option<PathBuf>,
    /// Whether the host refuses the guest's writes.
    pub read_only: bool,
    /// Whether the guest may keep what it has read for good, and so miss the host's changes.
    pub(crate) is_cached: bool,
    /// Whether the guest is trusted with the user's other files too.
    pub(crate) is_trusted: bool,
}

impl Share {
    /// A writable share, at the path that it has on the host.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            guest_path: None,
            read_only: false,
            is_cached: false,
            is_trusted: false,
        }
    }

    pub(crate) fn is_root(&self) -> bool {
        self.guest_path.as_deref() == Some(Path::new("/"))
    }

    /// The name by which the guest mounts the machine's share with this index.
    pub(crate) fn tag(index: usize) -> String {
        format!("share{index}")
    }
}
