//! Host files that go into a guest.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::error::{Context, Result};

/// A readable regular file, as it was when the configuration was checked.
#[derive(Clone, Debug)]
pub struct Input {
    pub path: PathBuf,
    pub size: u64,
    pub mode: u32,
    action: &'static str,
}

impl Input {
    /// `action` words the errors: "cannot {action} {path}".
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
            action,
        };
        input.open()?;
        Ok(input)
    }

    pub fn open(&self) -> Result<File> {
        self.explain(File::open(&self.path))
    }

    pub fn explain<T>(&self, result: io::Result<T>) -> Result<T> {
        result.file_context(self.action, &self.path)
    }

    /// Writes the whole file, which is `size` bytes, or fails.
    pub fn copy_to(&self, to: &mut impl Write) -> Result<()> {
        let file = self.open()?;
        let modified = || self.explain(file.metadata().and_then(|it| it.modified()));
        let before = modified()?;
        let mut stated_part = BufReader::with_capacity(128 << 10, (&file).take(self.size));
        let problem = if self.explain(io::copy(&mut stated_part, to))? < self.size {
            "it is shorter than its stated size"
        } else if self.explain((&file).read(&mut [0]))? > 0 {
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
