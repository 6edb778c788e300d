//! One connection to the agent. No wait outlasts its deadline or the machine.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use tallyvm_agent::protocol::{self, Kind};

use crate::devices::Console;
use crate::error::{Error, Result};
use crate::lifecycle::Lifecycle;

/// A guest that is going down may reset its devices first.
const TIME_TO_END: Duration = Duration::from_secs(5);

pub type Frame = (Kind, Vec<u8>);

/// What explains a call that fails.
pub struct Guest {
    pub lifecycle: Arc<Lifecycle>,
    pub console: Arc<Console>,
    pub max_file_size: u64,
}

/// The part of a call through which another thread can cancel it.
pub struct Line {
    socket: OwnedFd,
    is_cancelled: AtomicBool,
}

impl Line {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::SeqCst);
        _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }
}

pub struct Call {
    pub line: Arc<Line>,
    pub guest: Guest,
    unsent: VecDeque<u8>,
    start: Instant,
    agent_timeout: Duration,
    /// A command's own, which takes over once the agent has answered.
    command_timeout: Option<Duration>,
    is_answered: bool,
}

impl Call {
    pub fn new(socket: OwnedFd, guest: Guest, agent_timeout: Duration) -> Self {
        Self {
            line: Arc::new(Line {
                socket,
                is_cancelled: AtomicBool::new(false),
            }),
            guest,
            unsent: VecDeque::new(),
            start: Instant::now(),
            agent_timeout,
            command_timeout: None,
            is_answered: false,
        }
    }

    pub fn set_command_timeout(&mut self, timeout: Duration) {
        self.command_timeout = Some(timeout);
    }

    /// The frame goes out during the next waits.
    pub fn send(&mut self, kind: Kind, payload: &[u8]) {
        _ = protocol::send(&mut self.unsent, kind, payload);
    }

    pub fn send_all(&mut self, frames: &[u8]) {
        self.unsent.extend(frames);
    }

    /// Whether the agent has left a frame's worth unread.
    pub fn is_backed_up(&self) -> bool {
        self.unsent.len() >= protocol::MAX_PAYLOAD
    }

    /// Makes a request that has no payload and no result.
    pub fn ask(mut self, request: Kind) -> Result<()> {
        self.send(request, &[]);
        match self.receive()? {
            (Kind::Done, _) => Ok(()),
            _ => Err(self.nonsense()),
        }
    }

    pub fn receive(&mut self) -> Result<Frame> {
        self.await_answer()?;
        self.next_frame()
    }

    pub fn await_answer(&mut self) -> Result<()> {
        if !self.is_answered && self.next_frame()?.0 != Kind::Hello {
            return Err(self.nonsense());
        }
        self.is_answered = true;
        Ok(())
    }

    /// Returns true if `input` is ready, and false if only the agent is.
    pub fn wait_for(&mut self, input: BorrowedFd<'_>) -> Result<bool> {
        (self.wait(Some(input))).map_err(|error| self.explain(error.kind()))
    }

    /// The number in a frame that should hold just one.
    pub fn word(&self, payload: &[u8]) -> Result<u32> {
        (payload.try_into().map(u32::from_le_bytes)).map_err(|_| self.nonsense())
    }

    pub fn nonsense(&self) -> Error {
        self.explain(ErrorKind::InvalidData)
    }

    fn next_frame(&mut self) -> Result<Frame> {
        protocol::receive(&mut *self).map_err(|error| self.explain(error.kind()))
    }

    fn timeout(&self) -> Duration {
        match self.command_timeout {
            Some(timeout) if self.is_answered => timeout,
            Some(timeout) => timeout.min(self.agent_timeout),
            None => self.agent_timeout,
        }
    }

    fn time_left(&self) -> io::Result<Duration> {
        (self.timeout().checked_sub(self.start.elapsed())).ok_or(ErrorKind::TimedOut.into())
    }

    fn wait(&mut self, input: Option<BorrowedFd<'_>>) -> io::Result<bool> {
        loop {
            self.flush();
            let mut wanted = PollFlags::IN;
            wanted.set(PollFlags::OUT, !self.unsent.is_empty());
            let ended = self.guest.lifecycle.ended_event();
            let mut fds = [
                PollFd::from_borrowed_fd(self.line.socket.as_fd(), wanted),
                PollFd::from_borrowed_fd(ended, PollFlags::IN),
                PollFd::from_borrowed_fd(input.unwrap_or(ended), PollFlags::IN),
            ];
            let timeout = Timespec::try_from(self.time_left()?).ok();
            match rustix::event::poll(&mut fds, timeout.as_ref()) {
                Err(Errno::INTR) => continue,
                result => result?,
            };
            let [has_frame, has_ended, has_input] =
                fds.map(|fd| !(fd.revents() - PollFlags::OUT).is_empty());
            match (has_frame, has_ended, has_input) {
                (_, false, true) => return Ok(true),
                (true, ..) => return Ok(false),
                (_, true, _) => return Err(ErrorKind::UnexpectedEof.into()),
                _ => {}
            }
        }
    }

    /// An agent that has stopped reading may still have an answer on its way.
    fn flush(&mut self) {
        while let (bytes @ [_, ..], _) = self.unsent.as_slices() {
            match rustix::net::send(
                &self.line.socket,
                bytes,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(length) => drop(self.unsent.drain(..length)),
                Err(Errno::AGAIN) => return,
                Err(_) => self.unsent.clear(),
            }
        }
    }

    fn explain(&self, kind: ErrorKind) -> Error {
        let patience = match self.line.is_cancelled.load(Ordering::SeqCst) {
            true => Duration::ZERO,
            false => self.time_left().unwrap_or_default().min(TIME_TO_END),
        };
        let what = match kind {
            ErrorKind::TimedOut if Some(self.timeout()) == self.command_timeout => {
                return Error::TimedOut(self.timeout());
            }
            ErrorKind::TimedOut => format!("the guest used up its {:?}", self.agent_timeout),
            ErrorKind::InvalidData => "the guest's agent sent something senseless".into(),
            _ => match self.guest.lifecycle.wait_timeout(patience) {
                Ok(Some(exit)) => {
                    let detail = self.circumstances();
                    return Error::Ended { exit, detail };
                }
                Ok(None) => "the guest closed the agent's connection".into(),
                Err(error) => return error,
            },
        };
        Error::Guest(format!("{what} {}", self.circumstances()))
    }

    fn circumstances(&self) -> String {
        let when = match (self.is_answered, self.command_timeout) {
            (true, Some(_)) => "before the program had finished",
            (true, None) => "before its agent had finished",
            (false, _) => {
                "before its agent answered; to run a program, the kernel needs CONFIG_ACPI, \
                 CONFIG_DEVTMPFS, CONFIG_VIRTIO_MMIO and CONFIG_VIRTIO_VSOCKETS, built in or \
                 among the modules that it is given"
            }
        };
        match self.guest.console.tail() {
            tail if tail.is_empty() => when.into(),
            tail => format!("{when}. The console's last lines:\n{tail}"),
        }
    }
}

impl Read for Call {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            // A guest that never stops talking has a deadline too.
            self.time_left()?;
            self.flush();
            match rustix::net::recv(&self.line.socket, &mut *buffer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => self.wait(None)?,
                result => return Ok(result?.0),
            };
        }
    }
}
