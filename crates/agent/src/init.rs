//! Process 1 of the guest.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use crate::protocol::{self, Kind};
use crate::sys;

/// Runs the host's job and powers the machine off.
///
/// # Panics
///
/// In any process but init.
pub fn main() {
    assert_eq!(process::id(), 1, "the agent runs only as a guest's init");
    if let Err(error) = serve() {
        eprintln!("tallyvm-agent: {error}");
    }
    sys::power_off();
}

fn serve() -> io::Result<()> {
    for (kind, target) in [
        (c"proc", c"/proc"),
        (c"sysfs", c"/sys"),
        (c"devtmpfs", c"/dev"),
    ] {
        sys::mount_virtual(kind, target).map_err(because(&format!("cannot mount {kind:?}")))?;
    }
    fs::create_dir_all("/dev/shm")?;

    let stream = sys::connect_to_host(protocol::PORT)
        .map_err(because("cannot reach the host over vsock"))?;
    let mut from_host = BufReader::new(stream.try_clone()?);
    let host = Host(Mutex::new(stream));
    host.send(Kind::Hello, &[])?;

    let job = Job::receive(&mut from_host)?;
    job.run(&host, from_host)?;
    for path in &job.outputs {
        host.send_file(path)?;
    }
    // The host stops the machine when it has read everything; powering off would lose the rest.
    loop {
        thread::park();
    }
}

fn because(action: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{action}: {error}"))
}

#[derive(Default)]
struct Job {
    program: PathBuf,
    arguments: Vec<PathBuf>,
    environment: Vec<(PathBuf, PathBuf)>,
    outputs: Vec<PathBuf>,
    merge_stderr: bool,
    use_sockets: bool,
}

impl Job {
    /// Reads the job, and prepares the file system for it.
    fn receive(mut from_host: impl Read) -> io::Result<Self> {
        let mut job = Self::default();
        loop {
            let (kind, payload) = protocol::receive(&mut from_host)?;
            let mut fields = payload.split(|&byte| byte == 0);
            let mut field = || PathBuf::from(OsStr::from_bytes(fields.next().unwrap_or_default()));
            let (first, second) = (field(), field());
            match kind {
                Kind::Link => {
                    make_parent(&first);
                    // The user's own initrd may have the name already, and then it wins.
                    _ = symlink(second, first);
                }
                Kind::Directory => {
                    fs::create_dir_all(&first)?;
                    env::set_current_dir(first)?;
                }
                Kind::Variable => job.environment.push((first, second)),
                Kind::Argument => job.arguments.push(first),
                Kind::Output => {
                    make_parent(&first);
                    job.outputs.push(first);
                }
                Kind::MergeStderr => job.merge_stderr = true,
                Kind::UseSockets => job.use_sockets = true,
                Kind::Run => {
                    job.program = first;
                    return Ok(job);
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    /// The reading and the writing end of a new stream.
    fn channel(&self) -> io::Result<(File, File)> {
        let ends: [OwnedFd; 2] = if self.use_sockets {
            let pair = UnixStream::pair().map_err(because("cannot make a socket (CONFIG_UNIX)"))?;
            [pair.0.into(), pair.1.into()]
        } else {
            let (reader, writer) = io::pipe()?;
            [reader.into(), writer.into()]
        };
        Ok(ends.map(File::from).into())
    }

    fn run(&self, host: &Host, from_host: BufReader<File>) -> io::Result<()> {
        let (stdin_reader, stdin) = self.channel()?;
        let (stdout, stdout_writer) = self.channel()?;
        let mut command = Command::new(&self.program);
        if let Some((name, arguments)) = self.arguments.split_first() {
            command.arg0(name).args(arguments);
        }
        let spawned = command
            .env_clear()
            .envs(self.environment.iter().cloned())
            .stdin(stdin_reader)
            .stderr(if self.merge_stderr {
                stdout_writer.try_clone()?.into()
            } else {
                Stdio::piped()
            })
            .stdout(stdout_writer)
            .spawn();
        // It holds the program's ends of the streams, which would then never close.
        drop(command);
        let mut child = match spawned {
            Ok(child) => child,
            Err(error) => return host.send(Kind::NotStarted, error.to_string().as_bytes()),
        };

        thread::spawn(move || feed(from_host, stdin));
        let status = thread::scope(|scope| {
            scope.spawn(|| host.stream(Kind::Stdout, stdout));
            if let Some(stderr) = child.stderr.take() {
                scope.spawn(|| host.stream(Kind::Stderr, stderr));
            }
            let status = sys::reap_until(child.id());
            // What the program left running would hold its pipes open.
            sys::kill_all_but_init();
            status
        })?;
        host.send(Kind::Exited, &status.to_le_bytes())
    }
}

/// A failure shows later, and with a better message, when the path is used.
fn make_parent(path: &Path) {
    _ = path.parent().map(fs::create_dir_all);
}

fn feed(mut from_host: impl Read, mut stdin: File) {
    while let Ok((Kind::Stdin, bytes)) = protocol::receive(&mut from_host) {
        if bytes.is_empty() || stdin.write_all(&bytes).is_err() {
            break;
        }
    }
}

/// The sending side of the connection, which several threads share.
struct Host(Mutex<File>);

impl Host {
    fn send(&self, kind: Kind, payload: &[u8]) -> io::Result<()> {
        let stream = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        protocol::send(&*stream, kind, payload)
    }

    fn stream(&self, kind: Kind, mut source: impl Read) -> io::Result<()> {
        let mut buffer = vec![0; protocol::MAX_PAYLOAD];
        loop {
            match source.read(&mut buffer)? {
                0 => return Ok(()),
                length => self.send(kind, &buffer[..length])?,
            }
        }
    }

    /// Sends the file at `path`, or else the file of that name in the working directory.
    fn send_file(&self, path: &Path) -> io::Result<()> {
        let by_name = Path::new(path.file_name().unwrap_or_default());
        match open_regular(if path.exists() { path } else { by_name }) {
            Ok((file, mode)) => {
                self.send(Kind::File, &mode.to_le_bytes())?;
                self.stream(Kind::FileData, file)?;
                self.send(Kind::FileData, &[])
            }
            Err(error) => self.send(Kind::NoFile, error.to_string().as_bytes()),
        }
    }
}

/// Looks before it opens, since opening a FIFO would block.
fn open_regular(path: &Path) -> io::Result<(File, u32)> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    Ok((File::open(path)?, metadata.mode()))
}
