//! What a drive shares with the machine's owner. None of it is locked during a call to the host's
//! disk, so a disk that has stalled keeps nobody from it.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::{Disk, DriveStatistics};
use crate::config::{Cache, Drive, RateLimit};
use crate::devices::virtio::limiter::Limiter;
use crate::error::{Context, Result};
use crate::sys::lock;

pub struct Shared {
    cache: Cache,
    statistics: Mutex<DriveStatistics>,
    limiter: Mutex<Limiter>,
    closing: Mutex<Closing>,
    closed: Condvar,
}

#[derive(Default)]
struct Closing {
    is_done: bool,
    /// The first of the drive's files whose last sync has failed, which the guest cannot be told.
    failure: Option<(PathBuf, Errno)>,
}

impl Shared {
    pub fn new(drive: &Drive) -> Self {
        Self {
            cache: drive.cache,
            statistics: Mutex::default(),
            limiter: Mutex::new(Limiter::new(drive.limit)),
            closing: Mutex::default(),
            closed: Condvar::new(),
        }
    }

    pub fn statistics(&self) -> MutexGuard<'_, DriveStatistics> {
        lock(&self.statistics)
    }

    /// If a request of this size must wait, gives the time until which.
    pub fn admit(&self, bytes: u64) -> Result<(), Instant> {
        lock(&self.limiter).admit(bytes)
    }

    pub fn update_limit(&self, limit: RateLimit) {
        lock(&self.limiter).update(limit);
    }

    pub fn count_host_error(&self, error: Errno) {
        let mut statistics = self.statistics();
        statistics.host_errors += 1;
        statistics.last_host_error = Some(error.raw_os_error());
    }

    /// Syncs a file that no flush of the guest's will reach any more.
    pub fn retire(&self, disk: &mut Disk) {
        if self.cache == Cache::Writeback
            && let Err(error) = disk.sync_unflushed()
        {
            self.count_host_error(error);
            let mut closing = lock(&self.closing);
            closing.failure.get_or_insert((disk.path.clone(), error));
        }
    }

    pub fn close(&self, disk: &mut Disk) {
        self.retire(disk);
        lock(&self.closing).is_done = true;
        self.closed.notify_all();
    }

    /// Gives `None` if the drive has not been closed within `timeout`.
    pub fn wait_until_closed(&self, timeout: Duration) -> Option<Result<()>> {
        let is_open = |closing: &mut Closing| !closing.is_done;
        let waited = self
            .closed
            .wait_timeout_while(lock(&self.closing), timeout, is_open);
        let (closing, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if !closing.is_done {
            return None;
        }
        let Some((path, errno)) = &closing.failure else {
            return Some(Ok(()));
        };
        let message =
            format!("{errno}; the guest's last writes may be lost, so check its contents");
        Some(Err(io::Error::new(errno.kind(), message)).file_context("sync the disk", path))
    }
}

/// The cause to give when a disk has kept a caller waiting for all its `patience`.
pub fn stalled(patience: Duration) -> io::Error {
    let message = format!("it has not answered for {patience:?}; check the storage that holds it");
    io::Error::new(ErrorKind::TimedOut, message)
}
