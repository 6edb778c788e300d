//! Files that appear whole or not at all.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};

use tempfile::NamedTempFile;

/// A new file beside `path`, which `persist` puts in its place.
pub fn replacement_for(path: &Path, mode: u32) -> io::Result<NamedTempFile> {
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it exists and is not a regular file"));
    }
    let path = path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    // For its plain error, which does not name a temporary file.
    fs::metadata(directory)?;
    tempfile::Builder::new()
        .prefix(".tallyvm-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(directory)
}

pub trait Replacement {
    /// Puts it in its place, so that even a power cut leaves the old file or all of the new one.
    fn replace_durably(self, path: &Path) -> io::Result<()>;
}

impl Replacement for NamedTempFile {
    fn replace_durably(self, path: &Path) -> io::Result<()> {
        self.as_file().sync_data()?;
        let directory = fs::File::open(self.path().parent().unwrap_or(path))?;
        self.persist(path)?;
        directory.sync_all()
    }
}
