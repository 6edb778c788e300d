//! A file for a result. It is tried before the guest boots, so that no run is lost to a bad path.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tallyvm::{Error, Result};

pub struct Destination(pub PathBuf);

impl Destination {
    /// It leaves the file as it is, or absent.
    pub fn new(path: &Path) -> Result<Self> {
        let destination = Self(path.into());
        let tried = match File::options().append(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                File::create_new(path).and_then(|_| std::fs::remove_file(path))
            }
            opened => opened.map(drop),
        };
        destination.explain(tried).and(Ok(destination))
    }

    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.explain(
            File::create(&self.0)
                .map(BufWriter::new)
                .and_then(|mut file| {
                    fill(&mut file)?;
                    file.flush()
                }),
        )
    }

    fn explain(&self, result: io::Result<()>) -> Result<()> {
        let path = self.0.display();
        result
            .map_err(|cause| Error::Config(format!("cannot write {path}: {cause}; choose another")))
    }
}
