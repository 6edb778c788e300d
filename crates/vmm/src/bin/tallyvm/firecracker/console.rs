//! The guest's console, on the standard streams. As with Firecracker, a client may leave it unread.

use std::fs::File;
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
pub struct Lossy(pub File, pub Arc<Counts>);

impl Write for Lossy {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes).unwrap_or(0);
        self.1.written.fetch_add(written as u64, Relaxed);
        (self.1.dropped).fetch_add((bytes.len() - written) as u64, Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Standard output, made non-blocking unless it is a terminal, which the user's shell shares.
pub fn output() -> io::Result<File> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if !output.is_terminal() {
        rustix::io::ioctl_fionbio(&output, true)?;
    }
    Ok(output)
}

/// Standard input, if it is a terminal or a pipe. Anything else is not worth a thread.
///
/// A server is often put in a shell's background, where the user's next key would stop it.
pub fn input() -> io::Result<Option<OwnedFd>> {
    let stdin = io::stdin();
    let is_pipe = FileType::from_raw_mode(rustix::fs::fstat(&stdin)?.st_mode) == FileType::Fifo;
    let is_ours = is_pipe || stdin.is_terminal() && !terminal::is_in_background(&stdin);
    (is_ours.then(|| stdin.as_fd().try_clone_to_owned())).transpose()
}
