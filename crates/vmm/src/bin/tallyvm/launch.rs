//! What `run`, `stat` and `record` share: from flags to a running machine, and its exit code.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tallyvm::pmu::{self, Mode, Refusal, Request};
use tallyvm::sandbox::Role;
use tallyvm::{Command, Config, Error, InstalledKernel, Output, Result, Vm, VmBuilder};

use crate::args::Run;
use crate::{FAILED, TIMED_OUT, notify, statistics};

pub fn command(arguments: &Run) -> Result<Command> {
    let [name, rest @ ..] = &arguments.program[..] else {
        return Err(Error::Config("name a program to run, after --".into()));
    };
    let command = Command::new(name).args(rest);
    Ok(arguments.out.iter().fold(command, Command::output))
}

pub fn outputs_are_one_file() -> bool {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    rustix::fs::fstat(io::stdout()).map(identity) == rustix::fs::fstat(io::stderr()).map(identity)
}

pub fn configure(arguments: &Run, pmu: Request) -> Result<Config> {
    let mut config = match &arguments.kernel {
        Some(kernel) => Config::builder(kernel),
        None => InstalledKernel::find().map(|it| Config::builder(it.image).modules(it.modules))?,
    };
    config = config
        .cmdline(arguments.cmdline.as_deref().unwrap_or_default())
        .cpus(arguments.cpus)
        .memory_mib(arguments.memory)
        .pmu(pmu)
        .pin(arguments.pin.iter().cloned().flatten().map(usize::from));
    config = arguments.devices.add_to(config);
    if let Some(initrd) = &arguments.initrd {
        config = config.initrd(initrd);
    }
    if let Some(name) = arguments.program.first() {
        config = (arguments.file.iter()).fold(config.program(name), |config, it| config.file(it));
    }
    config.build()
}

/// Without a flag for it, a command that counts hardware events gets the best PMU that is safe.
fn pmu_request(arguments: &Run, command: &Command) -> Request {
    let mut request = arguments.pmu_request();
    if request.mode == Mode::Off && command.needs_pmu() {
        request.mode = Mode::Passthrough;
        if let Err(Error::Pmu(pmu::Error::Refused(Refusal::NoPassthrough { .. }))) =
            tallyvm::probe(&request)
        {
            notify("this host has no PMU passthrough, so KVM's slower emulated counters stand in");
            request.mode = Mode::Kvm;
        }
    }
    request
}

/// Boots a guest for `command`, and has `work` run it. Returns the exit code.
pub fn with_program(
    arguments: &Run,
    command: Command,
    needs_files: bool,
    work: impl FnOnce(&Vm, &Command) -> Result<u8> + Send + 'static,
) -> Result<u8> {
    command.check()?;
    let config = configure(arguments, pmu_request(arguments, &command))?;
    let needs_files = needs_files || !arguments.out.is_empty();
    with_machine(arguments, Vm::builder(&config), needs_files, |vm| {
        let code = supervise(vm, arguments.timeout, move |vm| {
            let code = work(vm, &command);
            // A guest that has failed to answer once would only keep us waiting.
            let responds = !matches!(code, Err(Error::Ended { .. } | Error::Guest(_)));
            if responds && !vm.machine().drives.is_empty() {
                vm.shut_down()?;
            }
            vm.stop();
            code
        });
        Ok(code?.unwrap_or_else(|| {
            let message = timed_out(arguments.timeout);
            notify(match vm.console_tail() {
                tail if tail.is_empty() => message,
                tail => format!("{message}. The console's last lines:\n{tail}"),
            });
            TIMED_OUT
        }))
    })
}

pub fn with_machine(
    arguments: &Run,
    mut builder: VmBuilder<'_>,
    needs_files: bool,
    work: impl FnOnce(&Arc<Vm>) -> Result<u8>,
) -> Result<u8> {
    let new_taps = arguments.devices.new_taps();
    if !arguments.no_seccomp {
        let mut roles = vec![Role::Owner, Role::Runner];
        roles.extend(needs_files.then_some(Role::Files));
        builder = builder.sandbox(true).confine_caller(&roles);
    }
    let vm = Arc::new(builder.start()?);
    if let Some(notice) = vm.pmu_plan().notice() {
        notify(notice);
    }
    new_taps.iter().for_each(notify);
    let code = work(&vm);
    // What has timed out may be a disk, which would then not answer.
    if !matches!(code, Ok(TIMED_OUT)) {
        arguments.devices.failed_disks(&vm).for_each(notify);
    }
    if arguments.stats {
        statistics::print(&vm);
    }
    code
}

/// Runs `command` on our own streams. Returns its exit code too.
pub fn pass_through(vm: &Vm, command: &Command, stdout: impl io::Write) -> Result<(u8, Output)> {
    let output = vm.stream(command, Some(io::stdin().as_fd()), stdout, io::stderr())?;
    output.missing_outputs.iter().for_each(notify);
    let (status, has_outputs) = (output.status, output.missing_outputs.is_empty());
    let code = (status.code().or(status.signal().map(|signal| 128 + signal)))
        .filter(|&code| code != 0 || has_outputs);
    let code = code.and_then(|code| code.try_into().ok());
    Ok((code.unwrap_or(FAILED), output))
}

/// Gives `None` after `timeout`. The work has a thread of its own, which is then left behind with
/// the machine, because either may be stuck in a write that nobody reads.
pub fn supervise<T: Send + 'static>(
    vm: &Arc<Vm>,
    timeout: Option<Duration>,
    work: impl FnOnce(&Vm) -> Result<T> + Send + 'static,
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

pub fn timed_out(timeout: Option<Duration>) -> String {
    let timeout = humantime::format_duration(timeout.unwrap_or_default());
    format!("timed out after {timeout}")
}
