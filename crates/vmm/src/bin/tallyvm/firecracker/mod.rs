//! `tallyvm` in Firecracker's place: one thread that serves the API and watches the machine.

mod console;
mod flags;
mod instance;
mod jobs;
mod live;
mod observer;
mod own;
mod reporter;
mod signals;
mod snapshots;
mod stdout;
mod totals;
mod translate;

use std::env;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use tallyvm::{Exit, Snapshot};
use tallyvm_api::log::{Level, PROCESS, one_line};
use tallyvm_api::{At, ConfigFile, FIRECRACKER_VERSION, Fault, Server};

use crate::notify::notify;
use crate::streams::Blocking;
use crate::terminal;
use flags::Flags;
use instance::{End, Instance};

// Firecracker's exit codes.
const FAILED: u8 = 1;
const BAD_FLAGS: u8 = 153;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Whether the command line is Firecracker's: it starts with a flag that is not ours, or the
/// program has Firecracker's name and is given none of our commands.
pub fn is_requested() -> bool {
    let mut arguments = env::args_os();
    let program = arguments.next().unwrap_or_default();
    let name = Path::new(&program).file_name().unwrap_or_default();
    let has_its_name = name.to_string_lossy().contains("firecracker");
    match arguments
        .next()
        .as_ref()
        .map(|first| first.as_encoded_bytes())
    {
        None | Some(b"-h" | b"--help" | b"--version") => has_its_name,
        Some(first) => first.starts_with(b"--"),
    }
}

/// Returns the exit code.
pub fn main() -> u8 {
    let flags = match Flags::of_this_process() {
        Ok(flags) => flags,
        Err(usage) => {
            _ = usage.print();
            return if usage.use_stderr() { BAD_FLAGS } else { 0 };
        }
    };
    if flags.version {
        // Clients read the first line.
        let text = format!("Firecracker v{FIRECRACKER_VERSION}\ninterface, by tallyvm {VERSION}");
        return writeln!(Blocking::new(io::stdout()), "{text}").map_or(FAILED, |()| 0);
    }
    if flags.snapshot_version || flags.describe_snapshot.is_some() {
        let version = flags
            .describe_snapshot
            .as_ref()
            .map_or(Ok(Snapshot::VERSION), Snapshot::version_of);
        let printed = version
            .map_err(notify)
            .map(|it| writeln!(Blocking::new(io::stdout()), "v{it}.0.0"));
        return if matches!(printed, Ok(Ok(()))) {
            0
        } else {
            FAILED
        };
    }
    if let Err(fault) = flags.reject_unsupported() {
        notify(fault);
        return BAD_FLAGS;
    }
    set_up_signals();
    let code = serve(&flags).map_err(notify).map_or(FAILED, |_| 0);
    match signals::caught() {
        Some(signal) => signals::die(signal),
        None => code,
    }
}

fn serve(flags: &Flags) -> Result<End, Fault> {
    let (stdout, relay) = stdout::open(!flags.no_seccomp)?;
    let result = Instance::new(flags, stdout).and_then(|mut instance| {
        let result = run(flags, &mut instance);
        instance.finish(result)
    });
    if let Some(relay) = relay {
        relay.drain();
    }
    result
}

fn run(flags: &Flags, instance: &mut Instance<'_>) -> Result<End, Fault> {
    let file = flags
        .config_file
        .as_deref()
        .map(|path| load(path, instance).map(|file| (path, file)))
        .transpose()?;
    let mut server = (!flags.no_api).then(|| bind(flags)).transpose()?;
    instance.reporter.note_startup(flags);
    let greeting = format_args!("Running tallyvm {VERSION} as Firecracker v{FIRECRACKER_VERSION}");
    instance.reporter.log.write(Level::Info, PROCESS, greeting);
    if let Some((path, file)) = file {
        instance
            .start()
            .map_err(|fault| in_file(path, file.locate(fault)))?;
    }

    loop {
        let timeout = instance.keep_time();
        match &mut server {
            Some(server) => {
                server.wait(instance.events(), timeout)?;
                server.serve_or_defer(|request| instance.answer(request));
            }
            None => wait(&instance.events(), timeout)?,
        }
        if let Some(signal) = signals::caught() {
            return Ok(End::Signal(signal));
        }
        let Some(vm) = instance.vm() else { continue };
        match vm.wait_timeout(Duration::ZERO)? {
            None => {}
            // With `panic=1` Linux reboots, so Firecracker counts a panic as a success too.
            Some(exit @ (Exit::PowerOff | Exit::Reboot | Exit::Panic)) => {
                return Ok(End::Guest(exit));
            }
            Some(exit) => return Err(Fault::new(exit)),
        }
    }
}

fn wait(events: &[BorrowedFd<'_>], timeout: Option<Duration>) -> io::Result<()> {
    let mut fds = Vec::from_iter(events.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, timeout.as_ref()))?;
    Ok(())
}

fn load(path: &Path, instance: &mut Instance<'_>) -> Result<ConfigFile, Fault> {
    // The fault may quote the file.
    let refuse = |fault| in_file(path, one_line(fault));
    let file = ConfigFile::read(path).map_err(refuse)?;
    instance.observer = file.observer;
    instance.settings.own = file.own;
    for (key, setting) in &file.settings {
        instance
            .set(setting.clone())
            .at(key)
            .map_err(|fault| refuse(file.locate(fault)))?;
    }
    for warning in file.warnings() {
        let warning = in_file(path, warning);
        instance.reporter.log.write(Level::Warn, PROCESS, warning);
    }
    Ok(file)
}

fn in_file(path: &Path, message: impl Display) -> Fault {
    Fault::new(format_args!("{}: {message}", path.display()))
}

fn bind(flags: &Flags) -> Result<Server, Fault> {
    Server::bind(&flags.api_sock, flags.http_api_max_payload_size).map_err(|cause| {
        let remedy = match cause.kind() {
            ErrorKind::AddrInUse => "remove it if no VM is using it",
            _ => "choose another path with --api-sock",
        };
        let path = flags.api_sock.display();
        Fault::new(format_args!(
            "cannot create the socket {path}: {cause}; {remedy}"
        ))
    })
}

fn set_up_signals() {
    // The first process of a PID namespace gets only the signals that it handles.
    if rustix::process::getpid().is_init() {
        terminal::restore_on(libc::SIGTERM);
    }
}
