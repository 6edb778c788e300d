//! Signals for a command that is under way.

use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::terminal::TerminalSize;
use crate::error::{Context, Result};

/// Sends signals to a [command](crate::Command::signaller) from another thread.
///
/// A command that a signal ends still gives its counts and its profile, which it does not after a
/// timeout. So this is the way to profile a server.
///
/// ```no_run
/// # use tallyvm::{Command, Sampling};
/// # fn example(vm: &tallyvm::Vm) -> tallyvm::Result<()> {
/// let signaller = tallyvm::Signaller::new()?;
/// let server = Command::new("server").sample(Sampling::new("cycles"));
/// let running = vm.spawn(&server.signaller(&signaller))?;
/// std::thread::sleep(std::time::Duration::from_secs(30));
/// signaller.send(libc::SIGINT);
/// let profile = running.wait()?.profile;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Signaller(Arc<Queue>);

/// In place of a signal's number, it says that a terminal's size follows.
const RESIZE: u8 = 0;

pub enum Message {
    Signal(u8),
    Resize([u8; 4]),
}

/// A byte for each signal.
#[derive(Debug)]
struct Queue {
    sender: UnixStream,
    receiver: UnixStream,
}

impl Signaller {
    /// Makes one. It serves one command at a time.
    pub fn new() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (sender, receiver) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)
                .context("create a socket pair")?;
        Ok(Self(Arc::new(Queue {
            sender: sender.into(),
            receiver: receiver.into(),
        })))
    }

    /// Sends `signal` to the program's process group, and does not wait. If no command is under
    /// way, the next one gets it. A number that is no signal is ignored.
    ///
    /// After `SIGKILL` the command's [output files](crate::Command::output) are not copied back,
    /// as they may be half written. A program that the guest has yet to start counts as killed by
    /// any signal, and has no counts. So does one in a snapshot whose agent is too old for signals.
    pub fn send(&self, signal: i32) {
        if let Ok(signal @ 1..=64) = u8::try_from(signal) {
            // It fails only with hundreds of signals waiting.
            _ = (&self.0.sender).write(&[signal]);
        }
    }

    /// Resizes the command's [terminal](crate::Command::terminal), if it has one. The program then
    /// gets `SIGWINCH`.
    pub fn resize(&self, size: TerminalSize) {
        _ = (&self.0.sender).write(&[&[RESIZE][..], &size.to_bytes()].concat());
    }

    pub(super) fn take(&self) -> Option<Message> {
        match self.read()? {
            [RESIZE] => self.read().map(Message::Resize),
            [signal] => Some(Message::Signal(signal)),
        }
    }

    fn read<const N: usize>(&self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (&self.0.receiver).read_exact(&mut bytes).ok()?;
        Some(bytes)
    }

    /// Readable while a signal waits.
    pub(super) fn event(&self) -> BorrowedFd<'_> {
        self.0.receiver.as_fd()
    }
}
