//! `tallyvm run`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use tallyvm::{Error, Exit, Result, Vm};

use crate::args::Run;
use crate::exit_code::FAILED;
use crate::launch::{self, Plan};
use crate::notify::notify;
use crate::observation;
use crate::overlap;
use crate::streams::{self, Blocking};
use crate::supervisor::Purpose;
use crate::terminal::RawMode;

/// Returns the exit code.
pub fn run(arguments: &Run) -> Result<u8> {
    if !arguments.program.is_empty() {
        let command = launch::command(arguments)?.merge_stderr(streams::outputs_are_one_file());
        let plan = Plan::new(command, Purpose::Program);
        return launch::with_program(arguments, plan, |job| Ok(job.run(io::stdout())?.0));
    }
    if arguments.devices.root_share().is_some() {
        let problem = "a directory can be the root only of a program; name one after --";
        return Err(Error::Config(problem.into()));
    }
    let config = launch::configure(arguments, arguments.pmu_request())?;
    let outputs = observation::output_paths(arguments);
    for output in &outputs {
        config.check_output_path(output.path)?;
    }
    overlap::check(&outputs, &config.input_paths())?;
    let builder = Vm::builder(&config)
        .console_input(duplicate(io::stdin())?)
        .console_output(Blocking::new(io::stdout()));
    launch::with_machine(arguments, builder, Purpose::Console, false, |vm, _| {
        run_console(&vm)
    })
}

fn run_console(vm: &Vm) -> Result<u8> {
    let raw_mode = RawMode::for_console(duplicate(io::stdin())?);
    if raw_mode.is_some() {
        notify("connected to the guest's console; Ctrl-] quits");
    }
    let exit = vm.wait();
    drop(raw_mode);

    let (exit, code) = match exit? {
        Exit::PowerOff => return Ok(0),
        // By the supervisor, which says why.
        Exit::Stopped => return Ok(FAILED),
        exit @ Exit::Reboot => (exit, 0),
        exit => (exit, FAILED),
    };
    notify(exit);
    Ok(code)
}

fn duplicate(stream: impl AsFd) -> Result<OwnedFd> {
    let duplicate = stream.as_fd().try_clone_to_owned();
    duplicate.map_err(|cause| Error::Config(format!("cannot connect the console: {cause}")))
}
