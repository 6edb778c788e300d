//! The conversation that runs one command.

use std::cell::Cell;
use std::io::{self, ErrorKind, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use rustix::io::Errno;
use tallyvm_agent::protocol::Kind;

use super::call::Call;
use super::event::Event;
use super::{Command, Output, files};
use crate::Profile;
use crate::error::{Context, Error, Result};

const CHUNK: usize = 64 << 10;

pub struct Invocation {
    pub call: Call,
    command: Command,
    events: Vec<Event>,
    outputs: Vec<PathBuf>,
    /// How much of the command's own input has been sent.
    input_sent: usize,
    input: Input,
}

#[derive(PartialEq)]
enum Input {
    Wanted,
    NotYetTaken,
    Ended,
}

impl Invocation {
    pub fn new(mut call: Call, command: &Command) -> Result<Self> {
        let (events, outputs) = (command.parse_events()?, command.output_paths()?);
        call.set_command_timeout(command.timeout);
        call.send_all(&command.describe()?);
        for event in &events {
            call.send(event.kind, event.as_bytes());
        }
        call.send(Kind::Run, &[]);
        Ok(Self {
            call,
            command: command.clone(),
            events,
            outputs,
            input_sent: 0,
            input: Input::Wanted,
        })
    }

    pub fn collect(self) -> Result<Output> {
        let limit = self.command.max_output;
        let room = Cell::new(Some(limit));
        let [mut stdout, mut stderr] = [(); 2].map(|()| Collector(Vec::new(), &room));
        let output = self.stream(None, [&mut stdout, &mut stderr]);
        room.get().ok_or(Error::TooMuchOutput(limit))?;
        Ok(Output {
            stdout: stdout.0,
            stderr: stderr.0,
            ..output?
        })
    }

    pub fn stream(
        mut self,
        stdin: Option<BorrowedFd<'_>>,
        [stdout, stderr]: [&mut dyn Write; 2],
    ) -> Result<Output> {
        let mut output = Output::default();
        let sampled = self.command.sampling.as_ref().zip(self.events.last());
        output.profile = sampled.map(|(it, event)| Profile::new(event.as_bytes(), it.max_bytes));
        loop {
            self.feed(stdin)?;
            let (to, bytes): (&mut dyn Write, _) = match self.call.receive()? {
                (Kind::Stdout, bytes) => (stdout, bytes),
                (Kind::Stderr, bytes) => (stderr, bytes),
                (Kind::Exited, status) => {
                    output.status = ExitStatus::from_raw(self.call.word(&status)?.cast_signed());
                    return self.finish(output);
                }
                (kind, payload) => {
                    self.take(kind, payload, &mut output)?;
                    continue;
                }
            };
            match to.write_all(&bytes).and_then(|()| to.flush()) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    output.status = ExitStatus::from_raw(libc::SIGPIPE);
                    return Ok(output);
                }
                result => result.context("pass on the program's output")?,
            }
        }
    }

    /// Sends more input if the agent wants it, unless the agent speaks before `stdin` does.
    fn feed(&mut self, stdin: Option<BorrowedFd<'_>>) -> Result<()> {
        if self.input != Input::Wanted {
            return Ok(());
        }
        let mut rest = self.command.input[self.input_sent..].chunks(CHUNK);
        if let Some(chunk) = rest.next() {
            self.call.send(Kind::Stdin, chunk);
            (self.input_sent, self.input) = (self.input_sent + chunk.len(), Input::NotYetTaken);
        }
        match stdin {
            None if rest.next().is_none() => self.send_input(&[]),
            Some(stdin) if self.input == Input::Wanted => {
                self.call.await_answer()?;
                let mut buffer = Vec::with_capacity(CHUNK);
                while self.input == Input::Wanted && self.call.wait_for(stdin)? {
                    // An input that cannot be read, such as a terminal that has hung up, has ended.
                    match rustix::io::read(stdin, rustix::buffer::spare_capacity(&mut buffer)) {
                        Err(Errno::AGAIN | Errno::INTR) => {}
                        _ => self.send_input(&buffer),
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn send_input(&mut self, bytes: &[u8]) {
        self.call.send(Kind::Stdin, bytes);
        self.input = match bytes {
            [] => Input::Ended,
            _ => Input::NotYetTaken,
        };
    }

    fn take(&mut self, kind: Kind, payload: Vec<u8>, output: &mut Output) -> Result<()> {
        let taken = match kind {
            Kind::Taken if self.input == Input::Ended => Some(()),
            // An agent that claims to have taken what it has not read would make the rest pile up.
            Kind::Taken => (!self.call.is_backed_up()).then(|| self.input = Input::Wanted),
            Kind::Records => output.profile.as_mut().map(|it| it.extend(&payload)),
            Kind::Counted => (self.counted().nth(output.counts.len()))
                .and_then(|event| event.count(&payload))
                .map(|count| output.counts.push(count)),
            Kind::NotCounted => return Err(self.cannot_count(&payload)?),
            _ => match self.command.refusal((kind, payload)) {
                Some(error) => return Err(error),
                None => None,
            },
        };
        taken.ok_or_else(|| self.call.nonsense())
    }

    fn counted(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(|event| event.kind == Kind::Count)
    }

    fn cannot_count(&self, payload: &[u8]) -> Result<Error> {
        let (index, number) = payload.split_at(payload.len() / 2);
        let event = self.events.get(self.call.word(index)? as usize);
        Ok(Error::CannotCount {
            event: event.ok_or_else(|| self.call.nonsense())?.name.clone(),
            cause: io::Error::from_raw_os_error(self.call.word(number)?.cast_signed()),
        })
    }

    fn finish(mut self, mut output: Output) -> Result<Output> {
        if output.counts.len() != self.counted().count() {
            return Err(self.call.nonsense());
        }
        for path in &self.outputs {
            match files::save(&mut self.call, path) {
                Err(missing @ Error::GuestFile { .. }) => output.missing_outputs.push(missing),
                result => result?,
            }
        }
        Ok(output)
    }
}

/// Keeps output for as long as there is room, which two of them share.
struct Collector<'a>(Vec<u8>, &'a Cell<Option<usize>>);

impl Write for Collector<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(kept, room) = self;
        room.update(|room| room?.checked_sub(bytes.len()));
        room.get().ok_or(ErrorKind::StorageFull)?;
        kept.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
