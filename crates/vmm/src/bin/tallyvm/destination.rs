//! A file for a result. It is tried before the guest boots, so that no run is lost to a bad path.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tallyvm::{Error, OutputFile, Result};

pub struct Destination {
    pub path: PathBuf,
    /// It is made first, so that a link that the guest makes in a share cannot redirect it.
    file: OutputFile,
}

impl Destination {
    /// It leaves the file as it is, or absent.
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            file: create(path).map_err(|cause| explain(path, &cause))?,
        })
    }

    /// If this fails, the file is as it was.
    pub fn write(mut self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let written = fill(&mut self.file).and_then(|()| self.file.commit());
        written.map_err(|cause| explain(&self.path, &cause))
    }
}

fn explain(path: &Path, cause: &io::Error) -> Error {
    let path = path.display();
    Error::Config(format!("cannot write {path}: {cause}; choose another"))
}

fn create(path: &Path) -> io::Result<OutputFile> {
    // A file that is read-only could be replaced, but is meant to stay.
    if path.is_file() {
        rustix::fs::access(path, Access::WRITE_OK)?;
    }
    OutputFile::create(path)
}
