//! Starts a program, and relays its standard streams to and from the host.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tallyvm_protocol::{Kind, receive, send};

use crate::children::Child;
use crate::ffi::{POLLIN, POLLOUT, SIGKILL, pollfd};
use crate::guest::Guest;
use crate::memory::OomMonitor;
use crate::perf::Events;
use crate::setup::Setup;
use crate::sys::{self, context};

const CHUNK_SIZE: usize = 64 << 10;
/// How much output to forward after the program has exited: as much as a pipe can hold. Without a
/// limit, a process that has left the process group could go on writing for ever.
const MAX_FINAL_CHUNKS: usize = 16;

/// A command, as the frames of one request describe it.
pub struct Job {
    pub arguments: Vec<PathBuf>,
    pub environment: BTreeMap<PathBuf, PathBuf>,
    pub directory: Option<PathBuf>,
    pub outputs: Vec<PathBuf>,
    pub events: Vec<(Kind, Vec<u8>)>,
    pub merges_stderr: bool,
    pub uses_sockets: bool,
}

/// The kind and payload of the frame that tells the host why the program did not start.
type SpawnError = (Kind, Vec<u8>);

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

    /// Starts the program in the background, with its streams on `/dev/null`.
    pub fn launch(&self, guest: &Guest, host: &File) -> io::Result<()> {
        match self.spawn(guest, [Stdio::null(), Stdio::null(), Stdio::null()]) {
            Ok(_) => send(host, Kind::Done, &[]),
            Err((kind, detail)) => send(host, kind, &detail),
        }
    }

    /// Runs the program to its end, and sends the host its output, counts and wait status.
    pub fn run(&self, guest: &Guest, host: &File) -> io::Result<()> {
        let mut events = Events::default();
        for (index, (kind, attributes)) in (0_u32..).zip(&self.events) {
            if let Err(error) = events.add(*kind, attributes) {
                let detail = [index.to_le_bytes(), sys::errno_bytes(&error)].concat();
                return send(host, Kind::NotCounted, &detail);
            }
        }
        let (mut streams, child_ends) = self.streams()?;
        streams.take_early_input(host)?;
        let oom_monitor = OomMonitor::start();
        let mut child = match self.spawn(guest, child_ends) {
            Ok(child) => child,
            Err((kind, detail)) => return send(host, kind, &detail),
        };
        let relayed = streams.relay(&child, &events, host);
        child.signal_group(SIGKILL);
        relayed?;
        for _ in 0..MAX_FINAL_CHUNKS {
            if !streams.forward_output(host)? {
                break;
            }
        }
        events.send_results(host)?;
        let status = child.wait_status()?;
        if oom_monitor.ran_out(status != [0; 4]) {
            send(host, Kind::OutOfMemory, &[])?;
        }
        send(host, Kind::Exited, &status)
    }

    fn spawn(
        &self,
        guest: &Guest,
        [stdin, stdout, stderr]: [Stdio; 3],
    ) -> Result<Child, SpawnError> {
        let not_found = || (Kind::NotFound, Vec::new());
        let not_started = |error: io::Error| (Kind::NotStarted, error.to_string().into());
        let (name, arguments) = self.arguments.split_first().ok_or_else(not_found)?;
        let search_path = self.environment.get(Path::new("PATH"));
        let mut command = guest
            .setup
            .command(name, search_path)
            .ok_or_else(not_found)?;
        command.args(arguments).env_clear().envs(&self.environment);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        if let Some(directory) = &self.directory {
            fs::create_dir_all(directory)
                .map_err(context("cannot make its directory"))
                .map_err(not_started)?;
            command.current_dir(directory);
        }
        guest.children.spawn(command).map_err(not_started)
    }

    fn streams(&self) -> io::Result<(Streams, [Stdio; 3])> {
        let (stdin_reader, stdin) = channel(self.uses_sockets)?;
        let (stdout, stdout_writer) = channel(self.uses_sockets)?;
        let (stderr, stderr_writer) = if self.merges_stderr {
            (None, stdout_writer.try_clone()?)
        } else {
            let (reader, writer) = channel(false)?;
            (Some(reader), writer)
        };
        sys::set_nonblocking(&stdin)?;
        sys::set_nonblocking(&stdout)?;
        if let Some(stderr) = &stderr {
            sys::set_nonblocking(stderr)?;
        }
        let streams = Streams {
            stdin: Some(stdin),
            input: Vec::new(),
            input_has_ended: false,
            signal: None,
            outputs: [(Kind::Stdout, Some(stdout)), (Kind::Stderr, stderr)],
            buffer: Vec::with_capacity(CHUNK_SIZE),
        };
        let child_ends = [stdin_reader, stdout_writer, stderr_writer];
        Ok((streams, child_ends.map(Stdio::from)))
    }
}

/// Returns the reading and the writing end of a new pipe or socket pair.
fn channel(is_socket: bool) -> io::Result<(File, File)> {
    let (reader, writer): (OwnedFd, OwnedFd) = if is_socket {
        let (reader, writer) =
            UnixStream::pair().map_err(context("cannot make a socket (CONFIG_UNIX)"))?;
        (reader.into(), writer.into())
    } else {
        let (reader, writer) = io::pipe()?;
        (reader.into(), writer.into())
    };
    Ok((reader.into(), writer.into()))
}

/// The agent's ends of the program's standard streams. They are non-blocking, and each becomes
/// `None` when it is closed.
struct Streams {
    stdin: Option<File>,
    input: Vec<u8>,
    input_has_ended: bool,
    /// One that the host has sent, and the program has yet to get.
    signal: Option<u8>,
    outputs: [(Kind, Option<File>); 2],
    buffer: Vec<u8>,
}

impl Streams {
    /// Relays input, signals, output and samples until the program exits. Fails if the host hangs
    /// up.
    fn relay(&mut self, child: &Child, events: &Events, host: &File) -> io::Result<()> {
        // Positions in `fds`. The three standard streams lie between the host and the rings.
        const CHILD: usize = 0;
        const HOST: usize = 1;
        const FIRST_RING: usize = 5;
        loop {
            if let Some(signal) = self.signal.take() {
                child.signal_group(signal.into());
            }
            let stdin = self.stdin.as_ref().filter(|_| !self.input.is_empty());
            let mut fds = vec![
                pollfd::new(Some(&child.status_pipe), POLLIN),
                pollfd::new(Some(host), POLLIN),
                pollfd::new(stdin, POLLOUT),
            ];
            let outputs = self.outputs.iter().map(|(_, file)| file.as_ref());
            let rings = events.rings.iter().map(|ring| Some(&ring.event));
            fds.extend(outputs.chain(rings).map(|file| pollfd::new(file, POLLIN)));
            sys::poll(&mut fds)?;
            if fds[CHILD].is_ready() {
                return Ok(());
            }
            if fds[HOST].is_ready() {
                self.take_frame(host)?;
            }
            self.write_input(host)?;
            self.forward_output(host)?;
            if fds[FIRST_RING..].iter().any(pollfd::is_ready) {
                events.send_records(host)?;
            }
        }
    }

    /// Passes on the input that came with the request. Otherwise it would depend on the scheduler
    /// whether a program that polls finds it, and its counts would vary.
    fn take_early_input(&mut self, host: &File) -> io::Result<()> {
        while !self.input_has_ended && self.signal.is_none() && sys::is_readable(host)? {
            self.take_frame(host)?;
        }
        self.write_input(host)
    }

    fn take_frame(&mut self, host: &File) -> io::Result<()> {
        let (kind, bytes) = receive(host)?;
        if kind == Kind::Signal
            && let [signal] = bytes[..]
        {
            self.signal = Some(signal);
        } else {
            self.input_has_ended = bytes.is_empty();
            self.input.extend(bytes);
        }
        Ok(())
    }

    fn write_input(&mut self, host: &File) -> io::Result<()> {
        if let Some(stdin) = &mut self.stdin
            && !self.input.is_empty()
        {
            match stdin.write(&self.input) {
                Ok(length) => {
                    self.input.drain(..length);
                }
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

    /// Sends the host up to one chunk of each output stream. Returns whether it sent anything.
    fn forward_output(&mut self, host: &File) -> io::Result<bool> {
        let mut had_any = false;
        for (kind, stream) in &mut self.outputs {
            let Some(file) = stream else { continue };
            self.buffer.clear();
            // `read_to_end` keeps the bytes that it has read even if it then fails.
            match file.take(CHUNK_SIZE as u64).read_to_end(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(CHUNK_SIZE) => {}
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
