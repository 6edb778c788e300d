//! The parts of an image, and where they come from.

use std::io::{self, Read};

use oci_spec::image::Descriptor;
use serde::de::DeserializeOwned;

use super::digest::{Digest, Verifier};
use super::error::{Error, Result};
use super::limits;

/// A manifest, a configuration or a layer.
#[derive(Debug, Clone)]
pub struct Blob {
    /// Its path in a directory or an archive.
    pub path: String,
    /// Old `docker save` archives give none for a layer, which leaves the check of its contents.
    pub digest: Option<Digest>,
    pub size: u64,
}

impl Blob {
    pub fn described(descriptor: &Descriptor) -> Result<Self> {
        let digest = Digest::given(descriptor.digest().as_ref())?;
        Ok(Self {
            path: format!("blobs/{}/{}", digest.algorithm(), digest.hex()),
            digest: Some(digest),
            size: descriptor.size(),
        })
    }

    pub fn check_size(&self, part: &str, actual: u64) -> Result<()> {
        let size = self.size;
        if actual == size {
            return Ok(());
        }
        let problem = if actual < size {
            format!("it is truncated to {actual} of {size} bytes")
        } else {
            format!("it is longer than the {size} bytes that it should have")
        };
        Err(Error::damaged(part, problem))
    }

    /// Reads and verifies a blob that is a JSON document.
    pub fn read_document(&self, part: &str, input: impl Read) -> Result<Vec<u8>> {
        limits::JSON.check(self.size)?;
        let mut input = Verifier::new(input.take(self.size + 1), self.digest.as_ref());
        let bytes = read_document(part, &mut input)?;
        self.check_size(part, input.count)?;
        input.verify(part)?;
        Ok(bytes)
    }
}

/// A directory, an archive or a registry. Its readers' errors wrap an [`Error`].
pub trait Source {
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>>;

    /// Registries keep manifests and indexes apart from other blobs.
    fn open_manifest(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        self.open(blob)
    }
}

/// A reader whose errors say where they came from.
pub struct Explained<R, F>(pub R, pub F);

impl<R: Read, F: Fn(io::Error) -> Error> Read for Explained<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map_err(|cause| io::Error::other(self.1(cause))),
            }
        }
    }
}

pub fn read_document(part: &str, input: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input
        .take(limits::JSON.most + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::reading(part, cause))?;
    limits::JSON.check(bytes.len())?;
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(part: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| Error::damaged(part, cause))
}
