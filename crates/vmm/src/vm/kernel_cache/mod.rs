//! Keeps the distribution's kernel unpacked, so that no guest has to unpack it.
//!
//! An entry is filled under another name and then renamed, so a reader needs no lock. Whoever
//! writes or removes an entry holds the lock, which ends with its process.

mod decompress;
mod entry;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use entry::{Entry, Source, WRITE};

use super::installed_kernel::InstalledKernel;
use crate::error::{Context, Result};

/// Nothing without this extension is ever removed.
const EXTENSION: &str = "unpacked";
const LOCK: &str = "lock";
const PARTIAL: &str = "partial.unpacked";
/// Unpacking takes a second or so. A process that holds the lock this long has been stopped.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

impl InstalledKernel {
    /// Returns a copy of this kernel that starts sooner, because it and its modules are unpacked.
    ///
    /// The copy is kept in the directory `cache`, which is created if need be. Later calls find it
    /// there until the kernel is upgraded, and remove it once the kernel is gone. Any number of
    /// processes can share the directory. If this fails, the kernel itself can still boot.
    ///
    /// The copy has only the modules that tallyvm loads, and boots without KASLR. Its
    /// [`builder`](Self::builder) also skips the check of those modules' signatures, unless the
    /// kernel enforces it. An image that is not compressed with gzip, LZ4, xz or zstd is used as
    /// it is.
    ///
    /// ```no_run
    /// # use tallyvm::InstalledKernel;
    /// let installed = InstalledKernel::find()?;
    /// let kernel = installed.unpacked("/var/cache/mine/kernels").unwrap_or(installed);
    /// let config = kernel.builder().program("true").build()?;
    /// # Ok::<(), tallyvm::Error>(())
    /// ```
    pub fn unpacked(&self, cache: impl AsRef<Path>) -> Result<Self> {
        let cache = cache.as_ref();
        let source = Source::of(self)?;
        let release = self.modules.file_name().unwrap_or_default().display();
        let directory = cache.join(format!("{release}-{:08x}.{EXTENSION}", source.digest()));
        let find = || Entry::open(&directory).filter(|entry| entry.is_from(&source));
        if let Some(entry) = find() {
            // A cache that is busy or read-only is of use all the same.
            if let Ok(_lock) = lock(cache, Duration::ZERO) {
                prune(cache, &directory);
            }
            return Ok(entry.into_kernel());
        }

        let _lock = lock(cache, PATIENCE).file_context(WRITE, cache)?;
        prune(cache, &directory);
        if let Some(entry) = find() {
            return Ok(entry.into_kernel());
        }
        _ = fs::remove_dir_all(&directory);
        let partial = cache.join(PARTIAL);
        fs::create_dir(&partial).file_context(WRITE, &partial)?;
        let mut entry = Entry::create(&partial, self, source).inspect_err(|_| {
            // The disk may be full.
            _ = fs::remove_dir_all(&partial);
        })?;
        entry.rename(directory)?;
        Ok(entry.into_kernel())
    }
}

fn lock(cache: &Path, patience: Duration) -> io::Result<File> {
    // Some distributions let only root read their kernels.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(cache)?;
    let file = File::create(cache.join(LOCK))?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(cause)) => return Err(cause),
            Err(TryLockError::WouldBlock) if start.elapsed() >= patience => {
                return Err(io::Error::other("another process keeps it locked"));
            }
            Err(TryLockError::WouldBlock) => thread::sleep(POLL_INTERVAL),
        }
    }
}

/// Removes what a killed process left, and the entries of kernels that have changed or gone.
fn prune(cache: &Path, in_use: &Path) {
    for found in fs::read_dir(cache).into_iter().flatten().flatten() {
        let path = found.path();
        if path == in_use || path.extension().is_none_or(|it| it != EXTENSION) {
            continue;
        }
        if path.ends_with(PARTIAL) || !Entry::open(&path).is_some_and(|it| it.is_current()) {
            _ = fs::remove_dir_all(path);
        }
    }
}
