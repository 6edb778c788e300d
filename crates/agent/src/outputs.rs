//! Finds the files that a command is to give back.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::files;

/// A file's inode and time of modification, if it is a regular file.
type Version = Option<(u64, i64, i64)>;

/// An output is at its path, or else under its last name in the working directory.
pub struct Output {
    pub path: PathBuf,
    by_name: PathBuf,
    /// What was at those two places before the program ran.
    before: [Version; 2],
}

impl Output {
    pub fn new(path: &Path, working_directory: &Path) -> Self {
        let by_name = working_directory.join(path.file_name().unwrap_or_default());
        let path = working_directory.join(path);
        Self {
            before: [version(&path), version(&by_name)],
            path,
            by_name,
        }
    }

    pub fn send(&self, host: &File, max_size: u64) -> io::Result<()> {
        // A file that was copied in has both names, and the program may have replaced either.
        let [at_path, by_name] = [version(&self.path), version(&self.by_name)];
        let is_stale = at_path.is_some()
            && at_path == self.before[0]
            && self.before[1].is_some()
            && by_name.is_some()
            && by_name != self.before[1];
        let is_at_path = self.path.exists() && !is_stale;
        let found = if is_at_path {
            &self.path
        } else {
            &self.by_name
        };
        files::get_tree(host, found, max_size)
    }
}

fn version(path: &Path) -> Version {
    let file = fs::metadata(path).ok().filter(|it| it.is_file())?;
    Some((file.ino(), file.mtime(), file.mtime_nsec()))
}
