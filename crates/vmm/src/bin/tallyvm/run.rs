//! `tallyvm run`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tallyvm::sandbox::Role;
use tallyvm::{Config, Error, Exit, Finished, Program, Result, Vm};

use crate::args::Run;
use crate::terminal::RawMode;
use crate::{FAILED, TIMED_OUT, notify, statistics};

/// Returns the exit code.
pub fn run(arguments: &Run) -> Result<u8> {
    let config = configure(arguments)?;
    let has_console = arguments.program.is_empty();
    let mut builder = Vm::builder(&config);
    if has_console {
        builder = builder
            .console_input(duplicate(io::stdin())?)
            .console_output(File::from(duplicate(io::stdout())?));
    }
    let new_taps = arguments.devices.new_taps();
    if !arguments.no_seccomp {
        let mut roles = vec![Role::Owner, Role::Runner];
        roles.extend((!arguments.out.is_empty()).then_some(Role::Files));
        builder = builder.sandbox(true).confine_caller(&roles);
    }
    let vm = Arc::new(builder.start()?);
    if let Some(notice) = vm.pmu_plan().notice() {
        notify(notice);
    }
    new_taps.iter().for_each(notify);
    let code = if has_console {
        run_console(&vm, arguments.timeout)
    } else {
        run_program(&vm, arguments.timeout)
    };
    // What has timed out may be a disk, which would then not answer.
    if !matches!(code, Ok(TIMED_OUT)) {
        arguments.devices.failed_disks(&vm).for_each(notify);
    }
    if arguments.stats {
        statistics::print(&vm);
    }
    code
}

fn configure(arguments: &Run) -> Result<Config> {
    let kernel = arguments.kernel.as_ref().ok_or_else(|| {
        Error::Config("no kernel to boot; name one with --kernel or TALLYVM_KERNEL".into())
    })?;
    let mut config = Config::builder(kernel)
        .cmdline(arguments.cmdline.as_deref().unwrap_or_default())
        .cpus(arguments.cpus)
        .memory_mib(arguments.memory)
        .pmu(arguments.pmu_request())
        .pin(arguments.pin.iter().cloned().flatten().map(usize::from));
    config = arguments.devices.add_to(config);
    if let Some(initrd) = &arguments.initrd {
        config = config.initrd(initrd);
    }
    if let [name, rest @ ..] = &arguments.program[..] {
        let program = Program::new(name)
            .args(rest)
            .merge_stderr(outputs_are_one_file());
        let program = arguments.file.iter().fold(program, Program::file);
        config = config.program(arguments.out.iter().fold(program, Program::output));
    }
    config.build()
}

fn outputs_are_one_file() -> bool {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    rustix::fs::fstat(io::stdout()).map(identity) == rustix::fs::fstat(io::stderr()).map(identity)
}

fn run_program(vm: &Arc<Vm>, timeout: Option<Duration>) -> Result<u8> {
    let finished = supervise(vm, timeout, |vm| {
        vm.run_program(Some(io::stdin().as_fd()), io::stdout(), io::stderr())
    });
    let Some(Finished {
        status,
        missing_outputs,
        ..
    }) = finished?
    else {
        notify(match vm.console_tail() {
            tail if tail.is_empty() => timed_out(timeout),
            tail => format!("{}. The console's last lines:\n{tail}", timed_out(timeout)),
        });
        return Ok(TIMED_OUT);
    };
    missing_outputs.iter().for_each(notify);
    if status.success() && !missing_outputs.is_empty() {
        return Ok(FAILED);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(FAILED))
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

/// Gives `None` after `timeout`. The work has a thread of its own, which is then left behind with
/// the machine, because either may be stuck in a write that nobody reads.
fn supervise<T: Send + 'static>(
    vm: &Arc<Vm>,
    timeout: Option<Duration>,
    work: fn(&Vm) -> Result<T>,
) -> Result<Option<T>> {
    let Some(timeout) = timeout else {
        return work(vm).map(Some);
    };
    let (report, result) = mpsc::channel();
    let shared = Arc::clone(vm);
    let worker = thread::spawn(move || _ = report.send(work(&shared)));
    match result.recv_timeout(timeout) {
        Ok(result) => result.map(Some),
        Err(RecvTimeoutError::Timeout) => {
            // Dropping the machine would wait for its vCPUs.
            std::mem::forget(Arc::clone(vm));
            vm.stop();
            // Unless it is stuck, it now removes any half-written output file.
            _ = result.recv_timeout(Duration::from_millis(200));
            Ok(None)
        }
        Err(RecvTimeoutError::Disconnected) => std::panic::resume_unwind(Box::new(worker.join())),
    }
}

fn timed_out(timeout: Option<Duration>) -> String {
    let timeout = humantime::format_duration(timeout.unwrap_or_default());
    format!("timed out after {timeout}")
}

fn duplicate(stream: impl AsFd) -> Result<OwnedFd> {
    (stream.as_fd().try_clone_to_owned())
        .map_err(|cause| Error::Config(format!("cannot connect the console: {cause}")))
}
