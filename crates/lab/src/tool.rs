//! Runs other programs.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};
use std::thread;

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::Cache;

/// Additions to [`Command`].
pub trait Tool {
    /// Has the kernel send `signal` to the program when the thread that started it ends.
    fn signal_when_orphaned(&mut self, signal: Signal) -> &mut Self;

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
    fn signal_when_orphaned(&mut self, signal: Signal) -> &mut Self {
        // SAFETY: The closure makes one system call, which touches no memory.
        unsafe { self.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?)) }
    }

    fn finish(&mut self) -> Result<Output> {
        let output = self.signal_when_orphaned(Signal::TERM).output();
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
