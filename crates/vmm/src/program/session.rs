//! The host's side of the conversation with the agent, which it does not trust.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::thread;
use std::time::Duration;

use tallyvm_agent::protocol::{self, Kind};
use tempfile::NamedTempFile;

use super::{Finished, Job, cannot_run};
use crate::devices::Console;
use crate::error::{Context, Error, Result, printable};
use crate::lifecycle::{Exit, Lifecycle};

const WRITE_OUTPUT: &str = "write the output file";

pub struct Session {
    pub job: Job,
    pub agent: UnixStream,
    /// The guest's memory, which holds its files.
    pub max_output_size: u64,
    pub boot_timeout: Duration,
}

/// Why a conversation stopped short.
enum Break {
    /// The connection has closed or timed out, or carried something that it should not.
    Agent(ErrorKind),
    Host(Error),
}

const NONSENSE: Break = Break::Agent(ErrorKind::InvalidData);

impl From<Error> for Break {
    fn from(error: Error) -> Self {
        Self::Host(error)
    }
}

impl Session {
    /// Runs the job, and then ends the machine.
    pub fn run(
        self,
        lifecycle: &Lifecycle,
        console: &Console,
        stdin: Option<BorrowedFd<'_>>,
        outputs: [&mut dyn Write; 2],
    ) -> Result<Finished> {
        thread::scope(|scope| {
            // However this ends, the feeding thread must not be left waiting.
            let _hang_up = HangUp(&self.agent, lifecycle);
            let explain = |stage, stop| match stop {
                Break::Host(error) => error,
                Break::Agent(kind) => self.explain(stage, kind, lifecycle, console),
            };
            self.await_hello()
                .map_err(|stop| explain(Stage::Boot, stop))?;
            (thread::Builder::new().name("stdin".into()))
                .spawn_scoped(scope, || self.feed(stdin, lifecycle))
                .context("start a thread")?;
            self.follow(outputs)
                .map_err(|stop| explain(Stage::Program, stop))
        })
    }

    fn receive(&self) -> Result<(Kind, Vec<u8>), Break> {
        protocol::receive(&self.agent).map_err(|error| Break::Agent(error.kind()))
    }

    fn await_hello(&self) -> Result<(), Break> {
        let set_timeout = |timeout| (self.agent.set_read_timeout(timeout)).context("set a timeout");
        set_timeout(Some(self.boot_timeout.max(Duration::from_millis(1))))?;
        let (Kind::Hello, _) = self.receive()? else {
            return Err(NONSENSE);
        };
        Ok(set_timeout(None)?)
    }

    /// Fails only when the agent has gone, which the receiving side reports.
    fn feed(&self, stdin: Option<BorrowedFd<'_>>, lifecycle: &Lifecycle) -> io::Result<()> {
        (&self.agent).write_all(&self.job.request)?;
        if let Some(stdin) = stdin {
            let mut buffer = vec![0; 64 << 10];
            while let Some(length @ 1..) = lifecycle.read(stdin, &mut buffer)? {
                protocol::send(&self.agent, Kind::Stdin, &buffer[..length])?;
            }
        }
        protocol::send(&self.agent, Kind::Stdin, &[])
    }

    fn follow(&self, [stdout, stderr]: [&mut dyn Write; 2]) -> Result<Finished, Break> {
        let finished = |status| Finished {
            status: ExitStatus::from_raw(status),
            missing_outputs: Vec::new(),
        };
        let mut finished = loop {
            let (to, bytes): (&mut dyn Write, _) = match self.receive()? {
                (Kind::Stdout, bytes) => (stdout, bytes),
                (Kind::Stderr, bytes) => (stderr, bytes),
                (Kind::Exited, status) => break finished(word(&status)?.cast_signed()),
                (Kind::NotStarted, reason) => {
                    return Err(cannot_run(&self.job.name, printable(&reason)).into());
                }
                (Kind::NotFound, _) => {
                    return Err(Error::ProgramNotFound(self.job.name.clone()).into());
                }
                _ => return Err(NONSENSE),
            };
            match to.write_all(&bytes).and_then(|()| to.flush()) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    return Ok(finished(libc::SIGPIPE));
                }
                result => result.context("pass on the program's output")?,
            }
        };
        for path in &self.job.outputs {
            match self.receive()? {
                (Kind::File, mode) => self.receive_file(path, word(&mode)?)?,
                (Kind::NoFile, reason) => finished.missing_outputs.push(Error::File {
                    action: "get from the guest",
                    path: path.clone(),
                    cause: io::Error::other(printable(&reason)),
                }),
                _ => return Err(NONSENSE),
            }
        }
        Ok(finished)
    }

    fn receive_file(&self, path: &Path, mode: u32) -> Result<(), Break> {
        let mut file = create_output(path, mode)?;
        let mut size = 0;
        loop {
            let (Kind::FileData, bytes) = self.receive()? else {
                return Err(NONSENSE);
            };
            if bytes.is_empty() {
                file.persist(path).file_context(WRITE_OUTPUT, path)?;
                return Ok(());
            }
            size += bytes.len() as u64;
            let written = if size > self.max_output_size {
                Err(io::Error::other("it is larger than the guest's memory"))
            } else {
                file.as_file_mut().write_all(&bytes)
            };
            written.file_context(WRITE_OUTPUT, path)?;
        }
    }

    fn explain(
        &self,
        stage: Stage,
        kind: ErrorKind,
        lifecycle: &Lifecycle,
        console: &Console,
    ) -> Error {
        // A guest that is going down may reset its devices first, so give it a moment.
        let what = match kind {
            ErrorKind::InvalidData => "the guest's agent sent something senseless".into(),
            ErrorKind::WouldBlock => format!("the guest used up its {:?}", self.boot_timeout),
            _ => match lifecycle.wait_timeout(Duration::from_secs(5)) {
                Ok(Some(exit)) => exit.to_string(),
                Ok(None) => "the guest closed the agent's connection".into(),
                Err(error) => return error,
            },
        };
        let when = match stage {
            Stage::Boot => {
                "before its agent answered; to run a program, the kernel needs CONFIG_ACPI, \
                 CONFIG_DEVTMPFS, CONFIG_VIRTIO_MMIO and CONFIG_VIRTIO_VSOCKETS built in"
            }
            Stage::Program => "before the program had finished",
        };
        Error::Guest(match console.tail() {
            tail if tail.is_empty() => format!("{what} {when}"),
            tail => format!("{what} {when}. The console's last lines:\n{tail}"),
        })
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Boot,
    Program,
}

struct HangUp<'a>(&'a UnixStream, &'a Lifecycle);

impl Drop for HangUp<'_> {
    fn drop(&mut self) {
        self.1.end(Ok(Exit::Stopped));
        _ = self.0.shutdown(Shutdown::Both);
    }
}

fn word(payload: &[u8]) -> Result<u32, Break> {
    payload.try_into().map(u32::from_le_bytes).or(Err(NONSENSE))
}

/// Makes the file that will replace `path` once it is whole.
pub fn create_output(path: &Path, mode: u32) -> Result<NamedTempFile> {
    let create = || {
        if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
            return Err(io::Error::other("it exists and is not a regular file"));
        }
        let directory = path.parent().unwrap_or(path);
        // For its plain error, which does not name a temporary file.
        fs::metadata(directory)?;
        tempfile::Builder::new()
            .prefix(".tallyvm-")
            .permissions(Permissions::from_mode(mode & 0o777 | 0o600))
            .tempfile_in(directory)
    };
    create().file_context(WRITE_OUTPUT, path)
}

#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
#[cfg(test)]
mod tests;
