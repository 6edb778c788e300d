//! A file of the host's that goes into a guest.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::error::{Context, Result};

/// A regular file that was readable when it was checked. It is not held open.
#[derive(Clone, Debug)]
pub struct Input {
    /// The file's path on the host.
    pub path: PathBuf,
    /// The file's size in bytes when it was checked.
    pub size: u64,
    /// The file's type and permissions, as in `st_mode`.
    pub mode: u32,
    /// When it was last modified, in seconds since 1970.
    pub(crate) modified: i64,
    action: &'static str,
}

impl Input {
    /// Checks that `path` is a regular file and can be opened.
    ///
    /// `action` says what the file is for. Every error about it begins "cannot {action} {path}".
    pub fn check(path: impl Into<PathBuf>, action: &'static str) -> Result<Self> {
        let path = path.into();
        let metadata = fs::metadata(&path).file_context(action, &path)?;
        // Opening a FIFO would block, and a device has no size.
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file")).file_context(action, &path);
        }
        let input = Self {
            path,
            size: metadata.len(),
            mode: metadata.mode(),
            modified: metadata.mtime(),
            action,
        };
        input.open()?;
        Ok(input)
    }

    /// Opens the file for reading.
    pub fn open(&self) -> Result<File> {
        self.explain(File::open(&self.path))
    }

    /// Adds the file's path and its action to the error, if `result` is one.
    pub fn explain<T>(&self, result: io::Result<T>) -> Result<T> {
        result.file_context(self.action, &self.path)
    }

    /// Copies the whole file, which is exactly [`size`](Self::size) bytes.
    ///
    /// This fails if the file now has another size, or is modified during the copy.
    pub fn copy_to(&self, to: &mut impl Write) -> Result<()> {
        let mut file = &self.open()?;
        let modified = move || self.explain(file.metadata().and_then(|it| it.modified()));
        let before = modified()?;
        let mut stated_part = BufReader::with_capacity(128 << 10, file.take(self.size));
        let problem = if self.explain(io::copy(&mut stated_part, to))? < self.size {
            "it is shorter than its stated size"
        } else if self.explain(file.read(&mut [0]))? > 0 {
            "it is longer than its stated size"
        } else if modified()? != before {
            "it was written to meanwhile"
        } else {
            return Ok(());
        };
        self.explain(Err(io::Error::other(format!(
            "{problem}; if it keeps changing, or the kernel makes it up as in /proc, give a copy"
        ))))
    }

    pub(crate) fn is_executable(&self) -> bool {
        self.mode & 0o111 != 0
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn problem(input: &Input, mut to: impl Write) -> String {
        input.copy_to(&mut to).unwrap_err().to_string()
    }

    #[test]
    fn a_file_that_is_not_as_it_was_stated_is_refused() {
        let made_up = Input::check("/proc/self/status", "copy").unwrap();
        assert!(problem(&made_up, io::sink()).contains("longer than its stated size"));

        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "four").unwrap();
        let input = Input::check(file.path(), "copy").unwrap();
        for (contents, words) in [("three", "longer"), ("one", "shorter")] {
            fs::write(&file, contents).unwrap();
            assert!(problem(&input, io::sink()).contains(words));
        }

        // Copying a file onto itself writes to it during the copy.
        fs::write(&file, "five").unwrap();
        file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert!(problem(&input, file.as_file()).contains("written to meanwhile"));
    }
}
