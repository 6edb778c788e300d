//! `tallyvm run`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use tallyvm::{Error, Exit, Result, Vm};

use crate::args::Run;
use crate::launch::{self, supervise, timed_out};
use crate::terminal::RawMode;
use crate::{FAILED, TIMED_OUT, notify};

/// Returns the exit code.
pub fn run(arguments: &Run) -> Result<u8> {
    if !arguments.program.is_empty() {
        let command = launch::command(arguments)?.merge_stderr(launch::outputs_are_one_file());
        return launch::with_program(arguments, command, false, |vm, command| {
            Ok(launch::pass_through(vm, command, io::stdout())?.0)
        });
    }
    let config = launch::configure(arguments, arguments.pmu_request())?;
    let builder = Vm::builder(&config)
        .console_input(duplicate(io::stdin())?)
        .console_output(File::from(duplicate(io::stdout())?));
    launch::with_machine(arguments, builder, false, |vm| {
        run_console(vm, arguments.timeout)
    })
}

fn run_console(vm: &Arc<Vm>, timeout: Option<Duration>) -> Result<u8> {
    let raw_mode = RawMode::enter(duplicate(io::stdin())?);
    if raw_mode.is_some() {
        notify("connected to the guest's console; Ctrl-] quits");
    }
    let exit = supervise(vm, timeout, Vm::wait);
    drop(raw_mode);

    let (message, code) = match exit? {
        Some(Exit::PowerOff) => return Ok(0),
        Some(exit @ Exit::Reboot) => (exit.to_string(), 0),
        Some(exit) => (exit.to_string(), FAILED),
        None => (timed_out(timeout), TIMED_OUT),
    };
    notify(message);
    Ok(code)
}

fn duplicate(stream: impl AsFd) -> Result<OwnedFd> {
    (stream.as_fd().try_clone_to_owned())
        .map_err(|cause| Error::Config(format!("cannot connect the console: {cause}")))
}
