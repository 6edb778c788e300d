//! The guest's console.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::FileType;

use crate::terminal;

/// How many bytes the guest has written, and how many more found no room.
#[derive(Default)]
pub struct Counts {
    pub written: AtomicU64,
    pub dropped: AtomicU64,
}

/// Drops what its file cannot take at once.
pub struct LossyWriter(pub Box<dyn Write + Send>, pub Arc<Counts>);

impl Write for LossyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes).unwrap_or(0);
        self.1.written.fetch_add(written as u64, Relaxed);
        self.1
            .dropped
            .fetch_add((bytes.len() - written) as u64, Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Standard input, unless it is `/dev/null`, which is not worth a thread.
///
/// A server is often put in a shell's background, where the user's next key would stop it.
pub fn input() -> io::Result<Option<OwnedFd>> {
    let stdin = io::stdin();
    let status = rustix::fs::fstat(&stdin)?;
    let is_device = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice;
    let is_null = is_device && status.st_rdev == rustix::fs::makedev(1, 3);
    if is_null || stdin.is_terminal() && terminal::is_in_background(&stdin) {
        return Ok(None);
    }
    stdin.as_fd().try_clone_to_owned().map(Some)
}
