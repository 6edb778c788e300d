//! The cache's files.
//!
//! | path | holds |
//! |---|---|
//! | `ready/ID/` | An image's disk and settings. The directory's time is that of the last use |
//! | `names/HASH` | The image that a registry name or a path last stood for |
//! | `partial/ID/` | Work in progress. Its maker holds a lock on the directory |
//!
//! Everything is made in `partial` and renamed when whole, so readers take no lock, and the kernel
//! releases the lock of a process that dies.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::disk::Disk;
use super::error::{Error, Result, printable};
use super::manifest::Settings;
use super::types::{Entry, Image};

const READY: &str = "ready";
const NAMES: &str = "names";
const PARTIAL: &str = "partial";
const DISK: &str = "disk.erofs";
const SETTINGS: &str = "settings.json";
const NAME: &str = "name.json";

pub struct Store {
    root: PathBuf,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct NameRecord {
    name: String,
    /// Tells whether an archive has changed since.
    stamp: String,
    id: String,
}

/// The right to work in a directory of `partial`. Dropping it removes what is left there.
pub struct Claim {
    path: PathBuf,
    lock: File,
}

impl Store {
    pub fn new(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root)
            .map_err(|cause| Error::file("find the image cache", root, cause))?;
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns an image if it is here, and notes its use.
    pub fn image(&self, id: &Digest) -> Option<Image> {
        let directory = self.path(READY, id);
        let settings = read_json(&directory.join(SETTINGS))?;
        if !directory.join(DISK).is_file() {
            return None;
        }
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        let times = Timestamps {
            last_access: now,
            last_modification: now,
        };
        // A read-only cache still serves its images.
        _ = rustix::fs::utimensat(CWD, &directory, &times, AtFlags::empty());
        Some(self.describe(id, settings))
    }

    fn describe(&self, id: &Digest, settings: Settings) -> Image {
        Image {
            disk: self.path(READY, id).join(DISK),
            id: id.to_string(),
            entrypoint: settings.entrypoint,
            command: settings.command,
            environment: settings.environment,
            user: settings.user,
            working_directory: settings
                .working_directory
                .map(|path| Path::new("/").join(path)),
        }
    }

    /// Returns an image, after having `write` make its disk if nobody has yet.
    pub fn image_or_make(
        &self,
        id: &Digest,
        settings: &Settings,
        write: impl FnOnce(Disk) -> Result<()>,
    ) -> Result<Image> {
        if let Some(image) = self.image(id) {
            return Ok(image);
        }
        let claim = self.claim(id)?;
        if let Some(image) = self.image(id) {
            return Ok(image);
        }
        let file = File::create(claim.path.join(DISK)).map_err(|cause| self.unwritable(cause))?;
        write(Disk::new(&self.root, file)?)?;
        let ready = self.path(READY, id);
        write_json(&claim.path.join(SETTINGS), settings)
            .and_then(|file| file.sync_all())
            .and_then(|()| remove_directory(&ready))
            .and_then(|()| fs::rename(&claim.path, &ready))
            .map_err(|cause| self.unwritable(cause))?;
        Ok(self.describe(id, settings.clone()))
    }

    /// Returns the image that a name stood for, if its stamp is the same.
    pub fn named(&self, name: &[u8], stamp: &str) -> Option<Image> {
        let record: NameRecord = read_json(&self.path(NAMES, &name_key(name)))?;
        if record.stamp != stamp {
            return None;
        }
        self.image(&Digest::parse(&record.id)?)
    }

    /// Waits until nobody else works on a name. It must come before any claim on an image.
    pub fn claim_name(&self, name: &[u8]) -> Result<Claim> {
        self.claim(&name_key(name))
    }

    /// Notes what a name stands for. It takes the name's claim, unless it is given.
    pub fn set_name(
        &self,
        name: &[u8],
        stamp: &str,
        image: &Image,
        claim: Option<Claim>,
    ) -> Result<()> {
        let path = self.path(NAMES, &name_key(name));
        let record = NameRecord {
            name: printable(String::from_utf8_lossy(name)),
            stamp: stamp.into(),
            id: image.id.clone(),
        };
        if read_json(&path).as_ref() == Some(&record) {
            return Ok(());
        }
        let claim = claim.map_or_else(|| self.claim_name(name), Ok)?;
        let partial = claim.path.join(NAME);
        // No sync is needed, because a torn record counts as none.
        write_json(&partial, &record)
            .and_then(|_| fs::rename(partial, path))
            .map_err(|cause| self.unwritable(cause))
    }

    fn claim(&self, key: &Digest) -> Result<Claim> {
        let path = self.path(PARTIAL, key);
        let claim = || loop {
            // An image may be private, and its disk shows every file to whoever can read it.
            let mut builder = DirBuilder::new();
            builder.recursive(true).mode(0o700);
            for kind in [READY, NAMES, PARTIAL] {
                builder.create(self.root.join(kind))?;
            }
            match builder.recursive(false).create(&path) {
                Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
                _ => {}
            }
            let lock = match File::open(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound && !path.is_symlink() => continue,
                result => result?,
            };
            match lock.lock() {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            // The last holder may have renamed or removed the directory.
            if is_at(&lock, &path) {
                return Ok(lock);
            }
        };
        let lock = claim().map_err(|cause| self.unwritable(cause))?;
        Ok(Claim { path, lock })
    }

    /// The most recently used come first.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let mut names: HashMap<String, Vec<String>> = HashMap::new();
        for key in self.keys(NAMES)? {
            if let Some(record) = read_json::<NameRecord>(&self.path(NAMES, &key)) {
                names.entry(record.id).or_default().push(record.name);
            }
        }
        let entry = |id: Digest| {
            let directory = self.path(READY, &id);
            let disk = directory.join(DISK).metadata().ok()?;
            let mut names = names.remove(&id.to_string()).unwrap_or_default();
            names.sort();
            Some(Entry {
                id: id.to_string(),
                names,
                size: disk.len().min(disk.blocks() * 512),
                last_used: directory.metadata().ok()?.modified().ok()?,
            })
        };
        let mut entries: Vec<_> = self.keys(READY)?.into_iter().filter_map(entry).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        Ok(entries)
    }

    /// It only removes, so it works on a full disk.
    pub fn prune(&self, unused_for: Duration) -> Result<Vec<Entry>> {
        for key in self.keys(PARTIAL)? {
            let path = self.path(PARTIAL, &key);
            if let Ok(lock) = File::open(&path)
                && lock.try_lock().is_ok()
            {
                drop(Claim { path, lock });
            }
        }
        let mut removed = self.list()?;
        removed.retain(|entry| entry.last_used.elapsed().unwrap_or_default() >= unused_for);
        for id in self.keys(READY)? {
            let directory = self.path(READY, &id);
            let text = id.to_string();
            if removed.iter().any(|entry| entry.id == text) || !directory.join(DISK).exists() {
                remove_directory(&directory)
                    .map_err(|cause| Error::file("remove", &directory, cause))?;
            }
        }
        for key in self.keys(NAMES)? {
            let path = self.path(NAMES, &key);
            let id = read_json(&path).and_then(|record: NameRecord| Digest::parse(&record.id));
            if !id.is_some_and(|id| self.path(READY, &id).exists()) {
                // A name without an image does no harm if it stays.
                _ = fs::remove_file(path);
            }
        }
        Ok(removed)
    }

    /// Lists a directory of the cache, without anything that the cache did not name.
    fn keys(&self, kind: &str) -> Result<Vec<Digest>> {
        let directory = self.root.join(kind);
        match fs::read_dir(&directory) {
            Ok(found) => Ok(found
                .filter_map(|found| Digest::from_hex(found.ok()?.file_name().to_str()?))
                .collect()),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(cause) => Err(Error::file("read", &directory, cause)),
        }
    }

    fn path(&self, kind: &str, key: &Digest) -> PathBuf {
        self.root.join(kind).join(key.hex())
    }

    fn unwritable(&self, cause: io::Error) -> Error {
        Error::writing(&self.root, cause)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // After a rename, the path may be someone else's. What stays is removed by a prune.
        if is_at(&self.lock, &self.path) {
            _ = fs::remove_dir_all(&self.path);
        }
        // A child process that another thread is starting may have a copy of the descriptor.
        _ = self.lock.unlock();
    }
}

/// The prefix keeps it from being the digest of any configuration.
fn name_key(name: &[u8]) -> Digest {
    Digest::of(&[b"name ", name].concat())
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let found = path.metadata().map(identity);
    found.is_ok_and(|found| {
        file.metadata()
            .map(identity)
            .is_ok_and(|held| held == found)
    })
}

/// Another process may be removing the same directory, or putting a new one in its place.
fn remove_directory(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(cause)
            if matches!(
                cause.kind(),
                ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty
            ) =>
        {
            Ok(())
        }
        result => result,
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write_json(path: &Path, value: &impl Serialize) -> io::Result<File> {
    let mut file = File::create(path)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    Ok(file)
}
