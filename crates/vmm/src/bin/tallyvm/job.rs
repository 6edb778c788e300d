//! Runs the user's program on our own streams.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tallyvm::{Command, Output, Result, Vm};

use crate::exit_code::FAILED;
use crate::missing_file::Watched;
use crate::notify::notify;
use crate::remedy;
use crate::streams::{Blocking, Stdin};
use crate::supervisor::Progress;
use crate::terminal::RawMode;

pub struct Job {
    pub vm: Arc<Vm>,
    pub command: Command,
    pub stdin: Stdin,
    pub progress: Arc<Progress>,
    pub has_terminal: bool,
    /// Whether the guest has only the files that were copied in.
    pub is_copied_in: bool,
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
        let mut stdout = Watched::new(stdout);
        let mut stderr = Watched::new(stderr);

        let input = self
            .has_terminal
            .then(|| self.stdin.as_fd().try_clone_to_owned());
        let raw_mode = input.and_then(|input| RawMode::for_program(input.ok()?));
        progress.is_program_running.store(true, Ordering::SeqCst);
        let output = if self.stdin.has_ended() {
            self.vm.stream(&command, None, &mut stdout, &mut stderr)
        } else {
            self.vm
                .stream_from(&command, &mut self.stdin, &mut stdout, &mut stderr)
        };
        progress.is_program_running.store(false, Ordering::SeqCst);
        drop(raw_mode);

        let output = output?;
        if self.is_copied_in
            && !output.status.success()
            && (stderr.tells_of_missing_file() || stdout.tells_of_missing_file())
        {
            notify(
                "the guest has only the files that were copied in; if the program needs more, \
                 add them with --file, or give it all of yours with --host-fs",
            );
        }
        Ok(output)
    }
}
