//! A file for a result. It is tried before the guest boots, so that no run is lost to a bad path.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tallyvm::{Error, OutputFile, Result};

pub struct Destination(pub PathBuf);

impl Destination {
    /// It leaves the file as it is, or absent.
    pub fn new(path: &Path) -> Result<Self> {
        let destination = Self(path.into());
        destination.explain(check_writable(path))?;
        Ok(destination)
    }

    /// If this fails, the file is as it was.
    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let written = OutputFile::create(&self.0).and_then(|mut file| {
            fill(&mut file)?;
            file.commit()
        });
        self.explain(written)
    }

    fn explain(&self, result: io::Result<()>) -> Result<()> {
        let path = self.0.display();
        result
            .map_err(|cause| Error::Config(format!("cannot write {path}: {cause}; choose another")))
    }
}

fn check_writable(path: &Path) -> io::Result<()> {
    // A file that is read-only could be replaced, but is meant to stay.
    if path.is_file() {
        rustix::fs::access(path, Access::WRITE_OK)?;
    }
    OutputFile::create(path).map(drop)
}
