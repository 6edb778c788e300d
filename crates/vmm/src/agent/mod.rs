//! The host's side of the conversations with the guest's agent, which it does not trust.

mod call;
mod command;
mod deadline;
mod diagnosis;
pub mod event;
#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
mod files;
mod invocation;
mod running;
mod signaller;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tallyvm_protocol::{Kind, SEED_SIZE};

pub use command::{Command, Output};
pub use event::{Count, Sampling};
pub use running::Running;
pub use signaller::Signaller;

use crate::Vm;
use crate::error::{Context, Error, Result};
use call::{Call, Guest};
use invocation::Invocation;

/// What a machine needs to call its agent.
pub struct Agent {
    /// New for each machine, and so for each clone of a snapshot.
    seed: [u8; SEED_SIZE],
    timeout: Duration,
    /// The guest's memory, which holds its files.
    max_file_size: u64,
}

impl Agent {
    pub fn new(timeout: Duration, max_file_size: u64) -> Result<Self> {
        Ok(Self {
            seed: crate::random::bytes()?,
            timeout,
            max_file_size,
        })
    }
}

/// Running programs. Each of these needs a machine that was given a
/// [program](crate::ConfigBuilder::program) or a [file](crate::ConfigBuilder::file), and waits for
/// it to boot. Any number may be under way at once.
impl Vm {
    /// Runs a command to its end, and collects its output. Its process group is then killed.
    pub fn run(&self, command: &Command) -> Result<Output> {
        Invocation::new(self.call()?, command)?.collect()
    }

    /// As [`run`](Self::run), but returns at once, with a future that needs no particular runtime.
    pub fn spawn(&self, command: &Command) -> Result<Running> {
        Running::start(Invocation::new(self.call()?, command)?)
    }

    /// As [`run`](Self::run), but passes the output on as it comes, without a limit. What can be
    /// read from `stdin` follows the command's own [input](Command::input).
    ///
    /// If a writer reports a broken pipe, the program counts as killed by `SIGPIPE`. While one
    /// blocks, so does this call, whatever the timeout.
    pub fn stream(
        &self,
        command: &Command,
        stdin: Option<BorrowedFd<'_>>,
        mut stdout: impl Write,
        mut stderr: impl Write,
    ) -> Result<Output> {
        match stdin {
            Some(stdin) => self.stream_from(command, &mut Descriptor(stdin), stdout, stderr),
            None => {
                Invocation::new(self.call()?, command)?.stream(None, [&mut stdout, &mut stderr])
            }
        }
    }

    /// As [`stream`](Self::stream), with a reader of your own. It is read only when its descriptor
    /// is ready, so it must not buffer. After `WouldBlock` it is tried again a little later, and
    /// any other error ends the input.
    pub fn stream_from(
        &self,
        command: &Command,
        stdin: &mut (impl Read + AsFd),
        mut stdout: impl Write,
        mut stderr: impl Write,
    ) -> Result<Output> {
        Invocation::new(self.call()?, command)?.stream(Some(stdin), [&mut stdout, &mut stderr])
    }

    /// Starts a command and leaves it running, also in the clones of a snapshot: a server, say.
    /// Its streams are `/dev/null`. Only its arguments, variables and directory apply.
    pub fn launch(&self, command: &Command) -> Result<()> {
        let mut call = self.call()?;
        call.send_all(&command.describe()?);
        call.send(Kind::Launch, &[]);
        match call.receive()? {
            (Kind::Done, _) => Ok(()),
            frame => Err((command.refusal(frame)).unwrap_or_else(|| call.nonsense())),
        }
    }

    /// Waits until the guest has booted and can take a command.
    pub fn wait_ready(&self) -> Result<()> {
        self.call()?.ask(Kind::Done)
    }

    /// Kills the guest's programs, leaves its disks clean, and stops the machine.
    pub fn shut_down(&self) -> Result<()> {
        let settled = self.call()?.ask(Kind::Settle);
        self.stop();
        settled
    }

    fn call(&self) -> Result<Call> {
        let agent = self.agent.as_ref().ok_or_else(|| {
            Error::Config("this VM has no agent; give a new one a program or a file".into())
        })?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, devices) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)
                .context("create a socket pair")?;
        self.small_devices.call_agent(devices)?;
        let guest = Guest {
            lifecycle: Arc::clone(&self.threads.lifecycle),
            console: Arc::clone(&self.bus.legacy.console),
            max_file_size: agent.max_file_size,
        };
        let mut call = Call::new(ours, guest, agent.timeout);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = u64::try_from(now.as_nanos()).unwrap_or(0).to_le_bytes();
        call.send(Kind::Refresh, &[&agent.seed[..], &now].concat());
        Ok(call)
    }
}

struct Descriptor<'a>(BorrowedFd<'a>);

impl Read for Descriptor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(self.0, buffer)?)
    }
}

impl AsFd for Descriptor<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0
    }
}

#[cfg(test)]
mod tests;
