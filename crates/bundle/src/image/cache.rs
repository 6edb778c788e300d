//! Gets an image from the cache, or from its source into the cache.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use super::archive::Archive;
use super::blob::Source;
use super::error::Error;
use super::local::Files;
use super::manifest::Plan;
use super::name::Name;
use super::reference::{Local, Reference};
#[cfg(feature = "registry")]
use super::registry::Registry;
use super::store::Store;
use super::types::{Entry, Image, Progress};
use super::unpack::unpack;

/// A directory that keeps container images as disks, by their digests.
///
/// Any number of threads and processes may share it. Of those that want the same new image, one
/// makes its disk while the others wait. A process that is killed leaves the cache usable. No call
/// starts a thread.
#[derive(Debug, Clone)]
pub struct Cache {
    directory: PathBuf,
    #[cfg(feature = "registry")]
    stall_timeout: Duration,
}

impl Cache {
    /// Names the cache's directory, which is created when the first image is stored.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            #[cfg(feature = "registry")]
            stall_timeout: Duration::from_secs(30),
        }
    }

    /// Sets how long a registry may send nothing before a pull fails. The default is 30 seconds.
    /// A pull that keeps moving may take any time.
    #[cfg(feature = "registry")]
    #[must_use]
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout;
        self
    }

    /// Returns an image, after making its disk if the cache does not have it.
    ///
    /// The reference is one of these, and a path that exists wins over a name:
    ///
    /// - the path of an OCI layout directory;
    /// - the path of an OCI or `docker save` archive, plain or compressed with gzip or zstd;
    /// - either path followed by `:TAG`, to choose among several images;
    /// - a name in a registry, such as `debian:12` or `localhost:5000/app@sha256:…`.
    ///
    /// A name that the cache knows is used without asking the registry, as `docker run` does.
    /// Logins come from Docker's `config.json`. `progress` is called while layers are read, and
    /// never for an image that is already cached.
    ///
    /// # Errors
    ///
    /// If the image cannot be found or fetched, is damaged, is not for linux/amd64 or exceeds a
    /// limit, or if the cache cannot be written.
    pub fn get(
        &self,
        reference: &OsStr,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Image, Error> {
        let store = Store::new(&self.directory)?;
        match Reference::parse(reference)? {
            Reference::Directory(local) => from_directory(&store, &local, progress),
            Reference::Archive(local, metadata) => {
                from_archive(&store, &local, &metadata, progress)
            }
            Reference::Registry(name) => match store.named(name.to_string().as_bytes(), "") {
                Some(image) => Ok(image),
                None => self.download(&store, &name, progress),
            },
        }
    }

    /// Does what [`get`](Self::get) does, but asks the registry again what the name stands for.
    /// Layers are only fetched if the cache does not have that image.
    ///
    /// # Errors
    ///
    /// As for `get`. After an error the name stands for the same image as before.
    pub fn pull(
        &self,
        reference: &OsStr,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Image, Error> {
        match Reference::parse(reference)? {
            Reference::Registry(name) => {
                self.download(&Store::new(&self.directory)?, &name, progress)
            }
            _ => self.get(reference, progress),
        }
    }

    /// Lists the cached images, the most recently used first.
    ///
    /// # Errors
    ///
    /// If the cache exists but cannot be read.
    pub fn list(&self) -> Result<Vec<Entry>, Error> {
        Store::new(&self.directory)?.list()
    }

    /// Removes the images that nobody has asked for within `unused_for`, and returns them.
    /// [`Duration::ZERO`] removes all. It also removes what interrupted runs left behind.
    ///
    /// A running VM keeps its open disk. A snapshot needs its image to be cached again before it is
    /// restored; the same image always gives the same disk at the same path.
    ///
    /// # Errors
    ///
    /// If the cache cannot be read, or an image cannot be removed.
    pub fn prune(&self, unused_for: Duration) -> Result<Vec<Entry>, Error> {
        Store::new(&self.directory)?.prune(unused_for)
    }

    #[cfg(feature = "registry")]
    fn download(
        &self,
        store: &Store,
        name: &Name,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Image, Error> {
        let mut registry = Registry::new(name, self.stall_timeout);
        let plan = registry.plan()?;
        let image = make(store, &mut registry, &plan, progress)?;
        store.set_name(name.to_string().as_bytes(), "", &image, None)?;
        Ok(image)
    }

    #[cfg(not(feature = "registry"))]
    fn download(
        &self,
        _: &Store,
        name: &Name,
        _: &mut dyn FnMut(Progress),
    ) -> Result<Image, Error> {
        Err(Error::Unsupported(format!(
            "{name} is not cached, and this program was built without the `registry` feature; give the path of an archive"
        )))
    }
}

/// A layout's few small documents are read each time, so a change to it always shows.
fn from_directory(
    store: &Store,
    local: &Local,
    progress: &mut dyn FnMut(Progress),
) -> Result<Image, Error> {
    let mut files = Files::new(local, None);
    let plan = files.plan()?;
    let image = make(store, &mut files, &plan, progress)?;
    // This name only serves lists, so a full or read-only cache may do without it.
    _ = store.set_name(&local.name(), "", &image, None);
    Ok(image)
}

/// An archive is only opened if it is new or has changed.
fn from_archive(
    store: &Store,
    local: &Local,
    metadata: &Metadata,
    progress: &mut dyn FnMut(Progress),
) -> Result<Image, Error> {
    let name = local.name();
    let stamp = format!(
        "{} {} {} {}.{} {}.{}",
        metadata.dev(),
        metadata.ino(),
        metadata.size(),
        metadata.mtime(),
        metadata.mtime_nsec(),
        metadata.ctime(),
        metadata.ctime_nsec()
    );
    if let Some(image) = store.named(&name, &stamp) {
        return Ok(image);
    }
    // Parallel runs would otherwise each decompress the archive.
    let claim = store.claim_name(&name)?;
    if let Some(image) = store.named(&name, &stamp) {
        return Ok(image);
    }
    let archive = Archive::open(&local.path, store.root())?;
    let mut files = Files::new(local, Some(archive));
    let plan = files.plan()?;
    let image = make(store, &mut files, &plan, progress)?;
    store.set_name(&name, &stamp, &image, Some(claim))?;
    Ok(image)
}

fn make(
    store: &Store,
    source: &mut dyn Source,
    plan: &Plan,
    progress: &mut dyn FnMut(Progress),
) -> Result<Image, Error> {
    store.image_or_make(&plan.id, &plan.settings, |disk| {
        unpack(source, plan, disk, progress)
    })
}
