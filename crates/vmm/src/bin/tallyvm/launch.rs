//! What `run`, `stat` and `record` share: from flags to a running machine, and its exit code.

use std::env;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tallyvm::pmu::{self, Mode, Refusal, Request};
use tallyvm::sandbox::Role;
use tallyvm::{Command, Config, Error, Result, Vm, VmBuilder};

use crate::args::Run;
use crate::exit_code::{TIMED_OUT, fail};
use crate::job::Job;
use crate::notify::notify;
use crate::overlap::{self, OutputPath};
use crate::streams::Stdin;
use crate::supervisor::{Cause, Progress, Purpose, Supervisor};
use crate::{observation, refusals, remedy, statistics, terminal};

const DISK_PATIENCE: Duration = Duration::from_secs(10);

/// What a subcommand wants of its program.
pub struct Plan<'a> {
    pub command: Command,
    pub purpose: Purpose,
    pub runs: u32,
    /// The files that the subcommand itself writes.
    pub results: Vec<OutputPath<'a>>,
    /// A file that it has read.
    pub input: Option<&'a Path>,
    /// Whether the guest needs last branch records, even without the flag for them.
    pub needs_lbr: bool,
}

impl Plan<'_> {
    pub fn new(command: Command, purpose: Purpose) -> Self {
        Self {
            command,
            purpose,
            runs: 1,
            results: Vec::new(),
            input: None,
            needs_lbr: false,
        }
    }
}

pub fn command(arguments: &Run) -> Result<Command> {
    let [name, rest @ ..] = &arguments.program[..] else {
        return Err(Error::Config("name a program to run, after --".into()));
    };
    let command = Command::new(name).args(rest);
    let size = terminal::size().unwrap_or_default();
    let command = arguments.environment.add_to_command(command, size);
    Ok(copied_outputs(arguments).fold(command, Command::output))
}

/// With `--host-fs`, what is below the working directory is in its place already.
fn copied_outputs(arguments: &Run) -> impl Iterator<Item = &PathBuf> {
    let is_below = |path: &Path| path.is_relative() && !path.iter().any(|name| name == "..");
    let keeps_directory = arguments.environment.keeps_working_directory();
    let outputs = arguments.out.iter();
    outputs.filter(move |path| !(keeps_directory && is_below(path)))
}

pub fn configure(arguments: &Run, pmu: Request) -> Result<Config> {
    let mut config = crate::guest_kernel::builder(arguments.kernel.as_deref())?;
    config = config
        .cmdline(arguments.cmdline.as_deref().unwrap_or_default())
        .cpus(arguments.cpus)
        .memory_mib(arguments.memory)
        .pmu(pmu)
        .spin_boost(arguments.spin_boost.unwrap_or_default())
        .emulator_filter(arguments.emulator_filter.unwrap_or_default())
        .pin(arguments.pin.iter().cloned().flatten().map(usize::from));
    config = arguments.devices.add_to(config);
    config = arguments.environment.add_to_config(config);
    if let Some(image) = &arguments.image {
        config = config.image(image);
    }
    if let Some(initrd) = &arguments.initrd {
        config = config.initrd(initrd);
    }
    if let Some(name) = arguments.program.first() {
        config = arguments
            .file
            .iter()
            .fold(config.program(name), |config, it| config.file(it));
    }
    config.build()
}

/// Without a flag for it, a command that counts hardware events gets the best PMU that is safe.
fn pmu_request(arguments: &Run, command: &Command, needs_lbr: bool) -> Request {
    let mut request = arguments.pmu_request();
    request.lbr |= needs_lbr;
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

/// Boots a guest for the plan's command, and has `work` run it. Returns the exit code.
pub fn with_program(
    arguments: &Run,
    plan: Plan<'_>,
    work: impl FnOnce(&mut Job) -> Result<u8> + Send + 'static,
) -> Result<u8> {
    let command = plan.command;
    let purpose = plan.purpose;
    command.check()?;
    let config = configure(arguments, pmu_request(arguments, &command, plan.needs_lbr))?;
    let mut outputs = plan.results;
    outputs.extend(observation::output_paths(arguments));
    for result in &outputs {
        config.check_output_path(result.path)?;
    }
    overlap::check_short_names(&arguments.file, &arguments.out)?;
    outputs.extend(copied_outputs(arguments).map(|it| copied_back(arguments, it)));
    let mut inputs = config.input_paths();
    inputs.extend(plan.input);
    overlap::check(&outputs, &inputs)?;

    let stdin = Stdin::new(plan.runs > 1);
    let needs_files = !outputs.is_empty();
    let has_terminal = arguments.environment.tty;
    let is_copied_in = !arguments.environment.host_fs
        && !arguments.devices.has_root()
        && arguments.image.is_none();
    if arguments.environment.host_fs && env::current_dir().is_ok_and(|it| it == Path::new("/")) {
        notify("the working directory is /, so nothing that the program writes is kept");
    }
    let builder = Vm::builder(&config);
    with_machine(
        arguments,
        builder,
        purpose,
        needs_files,
        move |vm, progress| {
            let mut job = Job {
                vm,
                command,
                stdin,
                progress,
                has_terminal,
                is_copied_in,
            };
            let code = work(&mut job);
            // A guest that has failed to answer once would only keep us waiting.
            let responds = !matches!(code, Err(Error::Ended { .. } | Error::Guest(_)));
            let machine = job.vm.machine();
            let has_writable_drive = machine.drives.iter().any(|drive| !drive.read_only);
            if responds && has_writable_drive {
                job.vm.shut_down()?;
            }
            code
        },
    )
}

/// A file may make the round trip, for the program to change it.
fn copied_back<'a>(arguments: &'a Run, path: &'a Path) -> OutputPath<'a> {
    let files = arguments.file.iter().map(PathBuf::as_path);
    OutputPath {
        flag: "--out",
        path,
        may_replace: files
            .chain(arguments.program.first().map(Path::new))
            .collect(),
    }
}

/// Starts the machine, and has `work` use it. After a signal, this ends the process by that signal.
pub fn with_machine(
    arguments: &Run,
    mut builder: VmBuilder<'_>,
    purpose: Purpose,
    needs_files: bool,
    work: impl FnOnce(Arc<Vm>, Arc<Progress>) -> Result<u8> + Send + 'static,
) -> Result<u8> {
    let new_taps = arguments.devices.new_taps();
    let observed = observation::Destinations::new(arguments)?;
    let scope = observed.scope();
    if !arguments.no_seccomp {
        let mut roles = vec![Role::Owner, Role::Runner];
        roles.extend(needs_files.then_some(Role::Files));
        if scope.is_some() {
            roles.extend([Role::Files, Role::Observer]);
        }
        builder = builder.sandbox(true).confine_caller(&roles);
    }
    let mut supervisor = Supervisor::new(purpose)?;
    let vm = Arc::new(builder.paused(scope.is_some()).start()?);
    if let Some(scope) = scope {
        vm.observe(scope)?;
        vm.resume()?;
    }
    if let Some(notice) = vm.pmu_plan().notice() {
        notify(remedy::for_notice(notice));
    }
    new_taps.iter().for_each(notify);

    let shared = (Arc::clone(&vm), Arc::clone(&supervisor.progress));
    let outcome = supervisor.run(purpose, arguments.timeout, || work(shared.0, shared.1));
    vm.stop();
    let mut code = match outcome {
        Ok(Ok(code)) => code,
        Ok(Err(cause)) => {
            // Dropping the machine would wait for its vCPUs.
            std::mem::forget(Arc::clone(&vm));
            supervisor.linger();
            terminal::restore();
            if purpose == Purpose::Measurement {
                notify("the guest has not handed over what it measured");
            }
            cause.exit_code()
        }
        Err(error) => fail(&error),
    };
    if supervisor.progress.cause.get() == Some(&Cause::Timeout) && code == TIMED_OUT {
        notify_of_timeout(arguments, &vm, purpose);
    }
    refusals::messages(&vm).iter().for_each(notify);
    arguments.devices.failed_disks(&vm).for_each(notify);
    if let Err(error) = sync_drives(&vm, &mut supervisor) {
        // Dropping the machine would wait for a disk that has stalled.
        std::mem::forget(Arc::clone(&vm));
        let failure = fail(&error);
        code = if code == 0 { failure } else { code };
    }
    if let Err(error) = observed.write(&vm) {
        let failure = fail(&error);
        code = if code == 0 { failure } else { code };
    }
    if let Err(error) = statistics::print(&vm, arguments.stats) {
        let failure = fail(&error);
        code = if code == 0 { failure } else { code };
    }
    Ok(code)
}

/// A slow disk is waited for, unless the user has asked for an end.
fn sync_drives(vm: &Vm, supervisor: &mut Supervisor) -> Result<()> {
    loop {
        match vm.stop_and_sync(DISK_PATIENCE) {
            Err(Error::File { cause, .. })
                if cause.kind() == ErrorKind::TimedOut && !supervisor.is_cut_short() => {}
            result => return result,
        }
    }
}

fn notify_of_timeout(arguments: &Run, vm: &Vm, purpose: Purpose) {
    let timeout = humantime::format_duration(arguments.timeout.unwrap_or_default());
    let tail = vm.console_tail();
    if tail.is_empty() || purpose == Purpose::Console {
        notify(format!("timed out after {timeout}"));
    } else {
        notify(format!(
            "timed out after {timeout}. The console's last lines:\n{tail}"
        ));
    }
}
