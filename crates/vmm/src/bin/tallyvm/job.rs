//! Runs the user's program on our own streams.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tallyvm::{Command, Output, Result, Vm};

use crate::exit_code::FAILED;
use crate::notify::notify;
use crate::remedy;
use crate::streams::{Blocking, Stdin};
use crate::supervisor::Progress;

pub struct Job {
    pub vm: Arc<Vm>,
    pub command: Command,
    pub stdin: Stdin,
    pub progress: Arc<Progress>,
}

impl Job {
    /// Runs it once, and says what has gone wrong around it. Returns the exit code too.
    pub fn run(&mut self, stdout: impl AsFd) -> Result<(u8, Output)> {
        let output = self.stream(stdout)?;
        let mut is_whole = output.missing_outputs.is_empty();
        for missing in &output.missing_outputs {
            notify(remedy::with_flags(missing));
        }
        if let Some(cause) = self.stdin.take_failure() {
            notify(format!(
                "cannot read standard input, so the program's has ended early: {cause}"
            ));
            is_whole &= cause.kind() == ErrorKind::IsADirectory;
        }
        if output.ran_out_of_memory {
            notify(format!(
                "the guest ran out of memory, which also holds its files; give it more than {} MiB \
                 with --memory",
                self.vm.machine().memory_mib
            ));
        }

        let status = output.status;
        let own_code = status.code().or(status.signal().map(|signal| 128 + signal));
        let code = match (self.progress.cause.get(), own_code) {
            (Some(cause), _) => cause.exit_code(),
            (None, Some(0)) if !is_whole => FAILED,
            (None, code) => code.and_then(|it| it.try_into().ok()).unwrap_or(FAILED),
        };
        Ok((code, output))
    }

    fn stream(&mut self, stdout: impl AsFd) -> Result<Output> {
        let progress = &self.progress;
        let command = self.command.clone().signaller(&progress.signaller);
        let command = command.input(self.stdin.rewind()?);
        let stdout = Blocking::new(stdout).unless(&progress.is_output_abandoned);
        let stderr = Blocking::new(io::stderr()).unless(&progress.is_output_abandoned);

        progress.is_program_running.store(true, Ordering::SeqCst);
        let output = if self.stdin.has_ended() {
            self.vm.stream(&command, None, stdout, stderr)
        } else {
            self.vm
                .stream_from(&command, &mut self.stdin, stdout, stderr)
        };
        progress.is_program_running.store(false, Ordering::SeqCst);
        output
    }
}
