//! Running other programs, and telling the user what takes so long.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::Cache;

const MOMENT: Duration = Duration::from_secs(3);
const HEARTBEAT: Duration = Duration::from_secs(30);

/// Writes to the real standard error, which unlike `eprintln!` the test runner does not capture.
pub fn progress(message: impl Display) {
    let _ = io::stderr().write_all(format!("lab: {message}\n").as_bytes());
}

/// Does `work`, and unless it is over in a moment, says so at its start, now and then, and at its end.
pub fn step<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let elapsed =
        move || humantime::format_duration(Duration::from_secs(start.elapsed().as_secs()));
    let (working, done) = mpsc::channel::<()>();
    let result = thread::scope(|scope| {
        scope.spawn(move || {
            let goes_on_for = |time| done.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if goes_on_for(MOMENT) {
                progress(what);
                while goes_on_for(HEARTBEAT) {
                    progress(format_args!("  still {what} ({})", elapsed()));
                }
                progress(format_args!("  {what} took {}", elapsed()));
            }
        });
        let _working = working;
        work()
    });
    result.with_context(|| format!("failed {what}"))
}

/// Additions to [`Command`].
pub trait Tool {
    /// Has the kernel send `signal` to the program when the thread that started it ends.
    fn signal_when_orphaned(&mut self, signal: libc::c_int) -> &mut Self;

    /// Runs the program to its end, or ours.
    fn finish(&mut self) -> Result<Output>;

    /// Returns the program's standard output, or if it failed, an error with its last words.
    fn judge(&self, output: &Output) -> Result<String>;

    /// Runs the program and judges it.
    fn run(&mut self) -> Result<String> {
        let output = self.finish()?;
        self.judge(&output)
    }
}

impl Tool for Command {
    fn signal_when_orphaned(&mut self, signal: libc::c_int) -> &mut Self {
        // SAFETY: The closure makes one system call, which touches no memory.
        unsafe {
            self.pre_exec(move || match libc::prctl(libc::PR_SET_PDEATHSIG, signal) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            })
        }
    }

    fn finish(&mut self) -> Result<Output> {
        let output = self.signal_when_orphaned(libc::SIGTERM).output();
        output.with_context(|| format!("cannot run {}", self.get_program().display()))
    }

    fn judge(&self, output: &Output) -> Result<String> {
        let stdout = String::from_utf8_lossy(&output.stdout);
        if !output.status.success() {
            let said = last_lines(&(stdout + String::from_utf8_lossy(&output.stderr)), 60);
            bail!(
                "{} ended with {}:\n{said}",
                self.get_program().display(),
                output.status
            );
        }
        Ok(stdout.into_owned())
    }
}

/// The end of `text`.
pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// A quiet, parallel `make`. Have it compile with `ccache`, which this sets up: that makes going back
/// to an earlier patch, or starting over after an interruption, cheap.
pub fn make(cache: &Cache) -> Result<Command> {
    let mut make = Command::new("make");
    make.arg("--silent")
        .arg(format!("--jobs={}", thread::available_parallelism()?))
        .env_remove("MAKEFLAGS")
        .env("CCACHE_DIR", cache.directory("ccache")?)
        .env("CCACHE_MAXSIZE", "2G")
        .env("CCACHE_INODECACHE", "1")
        // Sources are often seconds old, but never change during a build.
        .env("CCACHE_SLOPPINESS", "include_file_mtime,include_file_ctime");
    Ok(make)
}
