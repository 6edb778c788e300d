//! Starts, watches and ends the `virtiofsd` process of one share.

use std::fs::{File, Permissions};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

use crate::config::Share;
use crate::error::{Context, Error, Result, printable};
use crate::runtime::Lifecycle;
use crate::sys::signals;

const START: &str = "start the file server";
/// How much of the server's log is kept. A guest can make it log without end.
const LOG_TAIL: usize = 1024;
const TIME_TO_EXIT: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// Dropping it ends the process. So does the end of the thread that has started it.
pub struct Server {
    directory: PathBuf,
    /// The sandbox could not limit a signal by PID to this one process.
    pidfd: OwnedFd,
    connection: UnixStream,
    log: io::PipeReader,
}

impl Server {
    pub fn start(
        program: &Path,
        share: &Share,
        listener: UnixListener,
        connection: UnixStream,
    ) -> Result<Self> {
        let (log, log_writer) = io::pipe().context(START)?;
        let mut command = command(program, share);
        command.stdin(OwnedFd::from(listener));
        command.stdout(Stdio::null()).stderr(log_writer);
        let child = command.spawn().file_context(START, program)?;
        let pidfd = process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
        Ok(Self {
            directory: share.directory.clone(),
            pidfd: pidfd.context(START)?,
            connection,
            log,
        })
    }

    /// Returns when the machine has ended, or fails when the server has.
    pub fn supervise(self, lifecycle: &Lifecycle) -> Result<()> {
        let mut tail = Vec::new();
        let mut buffer = [0; LOG_TAIL];
        loop {
            let length = lifecycle.read(self.log.as_fd(), &mut buffer);
            match length.context("watch the file server")? {
                None => return Ok(()),
                Some(0) => break,
                Some(length) => tail.extend(&buffer[..length]),
            }
            tail.drain(..tail.len().saturating_sub(LOG_TAIL));
        }
        // Ending the server may take a while, and the guest must not fail of something else first.
        lifecycle.end(Err(Error::Guest(format!(
            "the file server for {} has died{}",
            self.directory.display(),
            explain(printable(&tail).trim())
        ))));
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.connection.shutdown(Shutdown::Both);
        let mut exited = [PollFd::new(&self.pidfd, PollFlags::IN)];
        if rustix::event::poll(&mut exited, Some(&TIME_TO_EXIT)) != Ok(1) {
            _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        }
        _ = process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED);
    }
}

/// The server takes a listening socket, and serves its first caller. Nobody else can be that, since
/// the socket has a name only briefly, and in a private directory.
pub fn connected_listener() -> io::Result<(UnixListener, UnixStream)> {
    let directory = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir()?;
    let handle = File::open(directory.path())?;
    // The directory's own path may be too long for a socket's address.
    let path = format!("/proc/self/fd/{}/socket", handle.as_raw_fd());
    let listener = UnixListener::bind(&path)?;
    Ok((listener, UnixStream::connect(&path)?))
}

fn command(program: &Path, share: &Share) -> Command {
    let mut command = Command::new(program);
    // It takes only paths that are UTF-8.
    command.current_dir(&share.directory).arg("--shared-dir=.");
    command.args(["--fd=0", "--sandbox=namespace", "--log-level=error"]);
    // Opening a file by its handle would get around that sandbox.
    command.arg("--inode-file-handles=never");
    if share.read_only {
        command.arg("--readonly");
    }
    if share.is_cached {
        // An overlay does not look into the mounts below its lower layer.
        command.args(["--cache=always", "--no-announce-submounts"]);
    }
    let user = process::geteuid();
    if user.is_root() {
        command.arg("--modcaps=-mknod");
    } else {
        // It cannot act as anybody else, so whatever any guest user makes is ours.
        let squash = |id: u32| format!("squash-guest:0:{id}:{}", u32::MAX);
        command.args(["--translate-uid", &squash(user.as_raw())]);
        command.args(["--translate-gid", &squash(process::getegid().as_raw())]);
    }
    // The program still needs its files after Ctrl-C.
    command.process_group(0);
    let prepare = || {
        signals::unblock_all();
        // A guest can keep it so busy that it would not notice our end.
        Ok(process::set_parent_process_death_signal(Some(
            Signal::KILL,
        ))?)
    };
    // SAFETY: the closure only makes system calls, which is safe after a fork.
    unsafe { command.pre_exec(prepare) };
    command
}

/// The rest of the message, given the server's last words.
fn explain(log: &str) -> String {
    let last = log.lines().last().unwrap_or_default();
    if log.contains("unexpected argument") || log.contains("wasn't expected") {
        ": it lacks an option; install virtiofsd 1.13 or later".into()
    } else if last.contains("sandbox") {
        format!(
            ": {last}; it needs mount, PID and network namespaces, and for an ordinary user also \
             user namespaces, so allow those"
        )
    } else if last.is_empty() {
        ", so the guest was stopped; find out what killed virtiofsd, and run again".into()
    } else {
        format!(", so the guest was stopped. Its last words: {last}")
    }
}
