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
use crate::sys::{self, because};
use crate::{disks, network};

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
    for (kind, target) in [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev")] {
        sys::mount(kind, target, kind, 0).map_err(because(&format!("cannot mount {kind:?}")))?;
    }
    fs::create_dir_all("/dev/shm")?;

    let stream = sys::connect_to_host(protocol::PORT)
        .map_err(because("cannot reach the host over vsock"))?;
    let mut from_host = BufReader::new(stream.try_clone()?);
    let host = Host(Mutex::new(stream));
    host.send(Kind::Hello, &[])?;

    let job = Job::receive(&mut from_host)?;
    let (ending, detail) = job.run(&host, from_host)?;
    if job.has_disks {
        disks::settle();
    }
    host.send(ending, &detail)?;
    for path in &job.outputs {
        host.send_file(path)?;
    }
    // The host stops the machine when it has read everything; powering off would lose the rest.
    loop {
        thread::park();
    }
}

#[derive(Default)]
struct Job {
    program: PathBuf,
    /// What the root disk has in place of `program`.
    on_disk: Option<PathBuf>,
    /// The loader for `program`, and where it finds libraries.
    loader: Option<(PathBuf, PathBuf)>,
    arguments: Vec<PathBuf>,
    environment: Vec<(PathBuf, PathBuf)>,
    outputs: Vec<PathBuf>,
    merge_stderr: bool,
    use_sockets: bool,
    has_disks: bool,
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
                Kind::SwitchRoot => disks::switch_root(first == Path::new("ro"))?,
                Kind::SettleDisks => job.has_disks = true,
                Kind::Interface => {
                    let (name, addresses) = (first.to_string_lossy(), second.to_string_lossy());
                    let addresses = Vec::from_iter(addresses.split(' ').flat_map(str::parse));
                    let action = format!("cannot set {name} up (CONFIG_INET, CONFIG_VIRTIO_NET)");
                    network::bring_up(&name, &addresses).map_err(because(&action))?;
                }
                Kind::Candidate => job.on_disk = job.on_disk.or(first.is_file().then_some(first)),
                Kind::Loader => job.loader = Some((first, second)),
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

    fn command(&self) -> Option<Command> {
        let (name, arguments) = self.arguments.split_first()?;
        let mut command = match (&self.on_disk, &self.loader) {
            (Some(program), _) => Command::new(program),
            (None, Some((loader, libraries))) => {
                let mut command = Command::new(loader);
                command.arg("--library-path").arg(libraries);
                command.arg("--argv0").arg(name).arg(&self.program);
                command
            }
            (None, None) if self.program.as_os_str().is_empty() => return None,
            (None, None) => Command::new(&self.program),
        };
        command.arg0(name).args(arguments);
        Some(command)
    }

    /// Returns the frame that says how the program ended.
    fn run(&self, host: &Host, from_host: BufReader<File>) -> io::Result<(Kind, Vec<u8>)> {
        let Some(mut command) = self.command() else {
            return Ok((Kind::NotFound, Vec::new()));
        };
        let (stdin_reader, stdin) = self.channel()?;
        let (stdout, stdout_writer) = self.channel()?;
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
            Err(error) => return Ok((Kind::NotStarted, error.to_string().into())),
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
        Ok((Kind::Exited, status.to_le_bytes().into()))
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
