//! Starts a program, and carries its streams.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::children::Child;
use crate::memory::Shortage;
use crate::perf::Events;
use crate::protocol::{Kind, receive, send};
use crate::request::Guest;
use crate::setup::Setup;
use crate::sys::{self, POLLIN, POLLOUT, SIGKILL, Watch, because};

const CHUNK: usize = 64 << 10;
/// As much as a pipe can hold. A process that has left the group could go on writing for ever.
const LAST_CHUNKS: usize = 16;

pub struct Job {
    pub arguments: Vec<PathBuf>,
    pub environment: BTreeMap<PathBuf, PathBuf>,
    pub directory: Option<PathBuf>,
    pub outputs: Vec<PathBuf>,
    pub events: Vec<(Kind, Vec<u8>)>,
    pub merges_stderr: bool,
    pub uses_sockets: bool,
}

/// The frame that says why there is no program.
type Refusal = (Kind, Vec<u8>);

impl Job {
    pub fn new(setup: &Setup) -> Self {
        Self {
            arguments: Vec::new(),
            environment: setup.environment.clone(),
            directory: None,
            outputs: Vec::new(),
            events: Vec::new(),
            merges_stderr: false,
            uses_sockets: setup.uses_sockets,
        }
    }

    pub fn within_directory(&self, path: &Path) -> PathBuf {
        self.directory.clone().unwrap_or_default().join(path)
    }

    pub fn launch(&self, guest: &Guest, host: &File) -> io::Result<()> {
        match self.spawn(guest, [(); 3].map(|()| Stdio::null())) {
            Ok(_) => send(host, Kind::Done, &[]),
            Err((kind, detail)) => send(host, kind, &detail),
        }
    }

    pub fn run(&self, guest: &Guest, host: &File) -> io::Result<()> {
        let mut events = Events::default();
        for (index, (kind, attributes)) in (0_u32..).zip(&self.events) {
            if let Err(error) = events.add(*kind, attributes) {
                let detail = [index.to_le_bytes(), sys::number(&error)].concat();
                return send(host, Kind::NotCounted, &detail);
            }
        }
        let (mut streams, programs_ends) = self.streams()?;
        let shortage = Shortage::watch();
        let mut child = match self.spawn(guest, programs_ends) {
            Ok(child) => child,
            Err((kind, detail)) => return send(host, kind, &detail),
        };
        let followed = streams.follow(&child, &events, host);
        child.signal_group(SIGKILL);
        followed?;
        for _ in 0..LAST_CHUNKS {
            if !streams.forward_output(host)? {
                break;
            }
        }
        events.send_results(host)?;
        let status = child.wait_status()?;
        if shortage.has_struck(status != [0; 4]) {
            send(host, Kind::OutOfMemory, &[])?;
        }
        send(host, Kind::Exited, &status)
    }

    fn spawn(&self, guest: &Guest, [stdin, stdout, stderr]: [Stdio; 3]) -> Result<Child, Refusal> {
        let not_found = || (Kind::NotFound, Vec::new());
        let not_started = |error: io::Error| (Kind::NotStarted, error.to_string().into());
        let (name, arguments) = self.arguments.split_first().ok_or_else(not_found)?;
        let search_list = self.environment.get(Path::new("PATH"));
        let mut command = (guest.setup.command(name, search_list)).ok_or_else(not_found)?;
        command.args(arguments).env_clear().envs(&self.environment);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        if let Some(directory) = &self.directory {
            let made = fs::create_dir_all(directory).map_err(because("cannot make its directory"));
            made.map_err(not_started)?;
            command.current_dir(directory);
        }
        guest.children.spawn(command).map_err(not_started)
    }

    fn streams(&self) -> io::Result<(Streams, [Stdio; 3])> {
        let (stdin_reader, stdin) = channel(self.uses_sockets)?;
        let (stdout, stdout_writer) = channel(self.uses_sockets)?;
        let (stderr, stderr_writer) = match self.merges_stderr {
            true => (None, stdout_writer.try_clone()?),
            false => channel(false).map(|(reader, writer)| (Some(reader), writer))?,
        };
        ([&stdin, &stdout].into_iter().chain(&stderr)).try_for_each(sys::set_nonblocking)?;
        let streams = Streams {
            stdin: Some(stdin),
            input: Vec::new(),
            input_has_ended: false,
            outputs: [(Kind::Stdout, Some(stdout)), (Kind::Stderr, stderr)],
            buffer: Vec::with_capacity(CHUNK),
        };
        let programs_ends = [stdin_reader, stdout_writer, stderr_writer];
        Ok((streams, programs_ends.map(Stdio::from)))
    }
}

/// The reading and the writing end of a new stream.
fn channel(is_socket: bool) -> io::Result<(File, File)> {
    let ends: [OwnedFd; 2] = if is_socket {
        let pair = UnixStream::pair().map_err(because("cannot make a socket (CONFIG_UNIX)"))?;
        [pair.0.into(), pair.1.into()]
    } else {
        let (reader, writer) = io::pipe()?;
        [reader.into(), writer.into()]
    };
    Ok(ends.map(File::from).into())
}

/// The agent's ends, none of which blocks. Each is `None` once it is over.
struct Streams {
    stdin: Option<File>,
    input: Vec<u8>,
    input_has_ended: bool,
    outputs: [(Kind, Option<File>); 2],
    buffer: Vec<u8>,
}

impl Streams {
    /// Returns when the program ends. It fails if the host hangs up.
    fn follow(&mut self, child: &Child, events: &Events, host: &File) -> io::Result<()> {
        loop {
            let stdin = self.stdin.as_ref().filter(|_| !self.input.is_empty());
            let mut watches = vec![
                Watch::new(Some(&child.ending), POLLIN),
                Watch::new(Some(host), POLLIN),
                Watch::new(stdin, POLLOUT),
            ];
            let outputs = self.outputs.iter().map(|(_, file)| file.as_ref());
            let rings = events.rings.iter().map(|ring| Some(&ring.event));
            watches.extend(outputs.chain(rings).map(|file| Watch::new(file, POLLIN)));
            sys::wait_for_any(&mut watches)?;
            if watches[0].is_ready() {
                return Ok(());
            }
            if watches[1].is_ready() {
                let (kind, bytes) = receive(host)?;
                if let (Kind::Signal, &[signal]) = (kind, &bytes[..]) {
                    child.signal_group(signal.into());
                } else {
                    self.input_has_ended = bytes.is_empty();
                    self.input.extend(bytes);
                }
            }
            self.feed(host)?;
            self.forward_output(host)?;
            if watches[5..].iter().any(Watch::is_ready) {
                events.send_records(host)?;
            }
        }
    }

    fn feed(&mut self, host: &File) -> io::Result<()> {
        if let (Some(stdin), [_, ..]) = (&mut self.stdin, &self.input[..]) {
            match stdin.write(&self.input) {
                Ok(length) => drop(self.input.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.stdin = None,
            }
            if self.input.is_empty() {
                send(host, Kind::Taken, &[])?;
            }
        }
        if self.input_has_ended && self.input.is_empty() {
            self.stdin = None;
        }
        Ok(())
    }

    /// Returns whether there was any.
    fn forward_output(&mut self, host: &File) -> io::Result<bool> {
        let mut had_any = false;
        for (kind, stream) in &mut self.outputs {
            let Some(file) = stream else { continue };
            self.buffer.clear();
            // It keeps what it has read when it meets an error.
            match file.take(CHUNK as u64).read_to_end(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(CHUNK) => {}
                _ => *stream = None,
            }
            if !self.buffer.is_empty() {
                send(host, *kind, &self.buffer)?;
                had_any = true;
            }
        }
        Ok(had_any)
    }
}
