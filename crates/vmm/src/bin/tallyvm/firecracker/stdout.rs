//! Standard output, for the log and the console. As with Firecracker, a client may leave it unread.
//!
//! Its mode belongs to all who share it, so it is used in whichever it has.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use tallyvm::sandbox;

use super::signals::Blocked;
use crate::streams::Blocking;

/// How long a socket's reader has to take the rest, at the end.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Stdout {
    /// A file, or a terminal, which the user is reading.
    Patient(Arc<File>),
    /// A write that finds no room fails at once.
    Pipe(Arc<File>),
}

/// The thread that copies from a pipe to a socket. A socket would be full after 278 writes, and the
/// console makes one for each byte.
pub struct Relay {
    ended: Receiver<()>,
}

pub fn open(is_sandboxed: bool) -> io::Result<(Stdout, Option<Relay>)> {
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let kind = file.metadata()?.file_type();
    if kind.is_socket() {
        let (pipe, relay) = Relay::start(file, is_sandboxed)?;
        Ok((Stdout::Pipe(Arc::new(pipe)), Some(relay)))
    } else if kind.is_fifo() {
        Ok((Stdout::Pipe(Arc::new(file)), None))
    } else {
        Ok((Stdout::Patient(Arc::new(file)), None))
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Patient(file) => Blocking::new(&**file).write(bytes),
            Self::Pipe(pipe) => {
                let mut room = [PollFd::new(&**pipe, PollFlags::OUT)];
                if rustix::event::poll(&mut room, Some(&Timespec::default()))? == 0 {
                    return Err(ErrorKind::WouldBlock.into());
                }
                // That much is sure to fit.
                pipe.write(&bytes[..bytes.len().min(libc::PIPE_BUF)])
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Relay {
    fn start(socket: File, is_sandboxed: bool) -> io::Result<(File, Self)> {
        let (reader, writer) = io::pipe()?;
        let (report, started) = mpsc::channel();
        let (end, ended) = mpsc::channel();
        thread::Builder::new()
            .name("stdout".into())
            .spawn(move || {
                let _blocked = Blocked::new();
                let mut confined = Ok(());
                if is_sandboxed {
                    confined = sandbox::confine(&[sandbox::Role::Console]);
                }
                _ = report.send(confined);
                _ = io::copy(&mut &reader, &mut Blocking::new(socket));
                _ = end.send(());
            })?;
        let confined = started.recv().map_err(io::Error::other)?;
        confined.map_err(io::Error::other)?;
        Ok((OwnedFd::from(writer).into(), Self { ended }))
    }

    /// Every [`Stdout`] should have been dropped.
    pub fn drain(self) {
        _ = self.ended.recv_timeout(PATIENCE);
    }
}
