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

    /// Writes exactly `size` bytes, or fails.
    pub fn copy_to(&self, to: &mut impl Write) -> Result<()> {
        let mut file = BufReader::with_capacity(128 << 10, self.open()?.take(self.size));
        if self.explain(io::copy(&mut file, to))? != self.size {
            return self.explain(Err(io::Error::other("it is shorter than its stated size")));
        }
        Ok(())
    }
}
