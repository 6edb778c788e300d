//! The one VM of the process, before and after boot, and what a client may do to it when.

use std::ffi::c_int;
use std::fmt::{self, Display};
use std::io::Write;
use std::mem;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{json, to_value};
use tallyvm::sandbox::Role;
use tallyvm::{Cache, Exit, Vm, VmBuilder};
use tallyvm_api::log::{Level, MACHINE, PROCESS};
use tallyvm_api::model::{Drive, IoEngine, LoadSnapshot};
use tallyvm_api::{
    Answer, At, Call, FIRECRACKER_VERSION, Fault, Observer, ObserverCall, OwnCall, Query, Reply,
    Request, Setting, Settings, Unsupported, open_output,
};

use super::console::{self, LossyWriter};
use super::flags::Flags;
use super::jobs::Jobs;
use super::reporter::Reporter;
use super::stdout::Stdout;
use super::{live, observer, own, signals, snapshots, translate};
use crate::refusals;
use crate::terminal::RawMode;

/// How long the drives have to sync at the end.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

/// Of the thread that serves the API. It starts a thread for each request that may be slow.
const SERVER_ROLES: [Role; 6] = [
    Role::Observer,
    Role::Owner,
    Role::Files,
    Role::Server,
    Role::Snapshots,
    Role::Runner,
];

/// Why the process ends, if not for a failure.
pub enum End {
    Guest(Exit),
    Signal(c_int),
}

impl Display for End {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Guest(exit) => exit.fmt(formatter),
            Self::Signal(signal) => write!(formatter, "signal {signal}"),
        }
    }
}

/// A machine that has booted.
struct Live {
    vm: Arc<Vm>,
    jobs: Jobs,
}

pub struct Instance<'a> {
    flags: &'a Flags,
    pub settings: Settings,
    log_path: Option<PathBuf>,
    metrics_path: Option<PathBuf>,
    serial_path: Option<PathBuf>,
    pub reporter: Reporter,
    /// How the guest is to be observed from its start.
    pub observer: Option<Observer>,
    stdout: Stdout,
    live: Option<Live>,
    _raw_mode: Option<RawMode>,
}

impl<'a> Instance<'a> {
    pub fn new(flags: &'a Flags, stdout: Stdout) -> Result<Self, Fault> {
        let mut instance = Self {
            flags,
            settings: Settings::default(),
            log_path: None,
            metrics_path: None,
            serial_path: None,
            observer: None,
            reporter: Reporter::new(&flags.id, stdout.clone()),
            stdout,
            live: None,
            _raw_mode: None,
        };
        flags
            .settings()
            .try_for_each(|setting| instance.set(setting))?;
        Ok(instance)
    }

    pub fn vm(&self) -> Option<&Vm> {
        self.live.as_ref().map(|live| &*live.vm)
    }

    /// The descriptors that become readable when the main loop has something to do.
    pub fn events(&self) -> Vec<BorrowedFd<'_>> {
        let mut events = Vec::from_iter(signals::event());
        if let Some(live) = &self.live {
            events.extend([live.vm.ended(), live.jobs.event()]);
        }
        events
    }

    pub fn answer(&mut self, request: &Request) -> Answer {
        if let Some(reply) = self.answer_own_route(request) {
            self.reporter.log_reply(request, &reply);
            return Answer::Now(reply);
        }
        let call = Call::parse(request);
        self.reporter.metrics.count_request(request, call.is_ok());
        if let (Ok(Call::Update(update)), Some(live)) = (&call, &mut self.live)
            && live.jobs.is_needed_for(update)
        {
            return Answer::Later(live.jobs.submit(request, update.clone()));
        }
        let reply = call.and_then(|call| self.execute(call));
        self.reporter.log_reply(request, &reply);
        Answer::Now(reply)
    }

    /// Gives `None` if the route is not one that tallyvm adds to Firecracker's.
    fn answer_own_route(&mut self, request: &Request) -> Option<Reply> {
        let vm = self.live.as_ref().map(|live| &*live.vm);
        if let Some(call) = ObserverCall::parse(request) {
            return Some(call.and_then(|call| observer::answer(call, vm, &mut self.observer)));
        }
        let call = OwnCall::parse(request)?;
        Some(call.and_then(|call| own::answer(call, vm, &mut self.settings)))
    }

    fn execute(&mut self, call: Call) -> Reply {
        match (call, &self.live) {
            (Call::Get(query), _) => self.get(query),
            (Call::Set(setting), None) => self.set(setting).map(|()| None),
            (Call::Start, None) => self.start().map(|()| None),
            (Call::Load(request), None) => self.load(&request).map(|()| None),
            (Call::Update(update), Some(Live { vm, .. })) => live::complete(
                vm,
                update,
                Instant::now(),
                &mut self.settings,
                &mut self.reporter,
            ),
            (Call::Set(Setting::Drive(_) | Setting::Interface(_)), Some(_)) => {
                Err(Unsupported::Hotplug.into())
            }
            (Call::Set(_) | Call::Start | Call::Load(_), Some(_)) => Err(Fault::new(
                "this is not supported after starting the microVM; send it before InstanceStart",
            )),
            (Call::Update(_), None) => Err(Fault::new(
                "this is not supported before starting the microVM; send InstanceStart first",
            )),
        }
    }

    fn get(&self, query: Query) -> Reply {
        let settings = &self.settings;
        Ok(Some(match query {
            Query::Balloon => to_value(settings.balloon.as_ref().ok_or_else(live::no_balloon)?)?,
            Query::Config => to_value(settings)?,
            Query::Instance => json!({
                "app_name": "tallyvm",
                "id": self.flags.id,
                "state": match &self.live {
                    None => "Not started",
                    Some(live) if live.vm.is_paused() && !live.jobs.is_pausing() => "Paused",
                    Some(_) => "Running",
                },
                "vmm_version": FIRECRACKER_VERSION,
            }),
            Query::Machine => to_value(&settings.machine_config)?,
            Query::Pmu => to_value(&settings.pmu)?,
            Query::Version => json!({ "firecracker_version": FIRECRACKER_VERSION }),
        }))
    }

    /// A setting that is refused changes nothing.
    pub fn set(&mut self, setting: Setting) -> Result<(), Fault> {
        match setting {
            Setting::Logger(logger) => {
                self.reporter.log.configure(&logger)?;
                self.log_path = logger.log_path.or(self.log_path.take());
            }
            Setting::Metrics(output) => {
                self.reporter.metrics.configure(&output, &self.flags.id)?;
                self.metrics_path = Some(output.metrics_path);
            }
            Setting::Serial(serial) if serial.rate_limiter.is_some() => {
                return Err(Unsupported::SerialRateLimit).at("rate_limiter");
            }
            Setting::Serial(serial) => self.serial_path = serial.serial_out_path,
            _ => {
                translate::check(&setting, &self.settings.machine_config)?;
                let mut settings = self.settings.clone();
                settings.record(setting);
                _ = translate::builder(&settings)?;
                self.settings = settings;
            }
        }
        Ok(())
    }

    pub fn start(&mut self) -> Result<(), Fault> {
        if self.settings.boot_source == Default::default() {
            return Err(Fault::new(
                "there is no kernel to boot; PUT /boot-source first",
            ));
        }
        let boot_timer = self.flags.boot_timer.then(|| self.reporter.boot_timer());
        let config = translate::config(&self.settings)?;
        let builder = match boot_timer {
            Some(boot_timer) => Vm::builder(&config).on_boot_signal(boot_timer),
            None => Vm::builder(&config),
        };
        self.launch(builder, true)
    }

    fn load(&mut self, request: &LoadSnapshot) -> Result<(), Fault> {
        if self.settings != Settings::default() {
            return Err(Fault::new(
                "loading a snapshot is not allowed after configuring a machine to boot; load it \
                 in a new process",
            ));
        }
        let start = Instant::now();
        let snapshot = snapshots::open(request)?;
        self.launch(Vm::restore(&snapshot), request.resume_vm)?;
        self.settings = snapshots::settings(snapshot.machine());
        self.reporter
            .note_duration(["load_snapshot", "vmm_load_snapshot"], start);
        Ok(())
    }

    fn launch(&mut self, builder: VmBuilder<'_>, runs: bool) -> Result<(), Fault> {
        let mut output: Box<dyn Write + Send> = Box::new(self.stdout.clone());
        let mut input = None;
        match &self.serial_path {
            Some(path) => output = Box::new(open_output(path).at("serial.serial_out_path")?),
            None => input = console::input()?,
        }
        let output = LossyWriter(output, Arc::clone(&self.reporter.console));
        let mut builder = builder.console_output(output);
        if let Some(input) = &input {
            builder = builder.console_input(input.try_clone()?);
        }
        if !self.flags.no_seccomp {
            builder =
                builder
                    .sandbox(true)
                    .confine_caller(match (self.flags.no_api, self.observer) {
                        (true, None) => &[Role::Owner],
                        (true, Some(_)) => &[Role::Owner, Role::Observer],
                        (false, _) => &SERVER_ROLES,
                    });
        }
        let own_files = [
            &self.flags.config_file,
            &self.log_path,
            &self.metrics_path,
            &self.serial_path,
        ];
        let jobs = Jobs::new(own_files.into_iter().flatten().cloned().collect())?;
        signals::prepare()?;
        let builder = builder.paused(!runs || self.observer.is_some());
        let vm = builder.start().map_err(translate::blame)?;
        if let Some(settings) = self.observer {
            observer::attach(&vm, settings)?;
            if runs {
                vm.resume()?;
            }
        }
        self.log_differences(&vm);
        self._raw_mode = input.and_then(RawMode::for_console);
        if vm.machine().drives.iter().any(needs_sync) {
            signals::catch();
        }
        let vm = Arc::new(vm);
        self.live = Some(Live { vm, jobs });
        Ok(())
    }

    /// Where the machine is not quite what was asked for.
    fn log_differences(&self, vm: &Vm) {
        let is_async = |drive: &Drive| drive.io_engine == Some(IoEngine::Async);
        let differences = [
            vm.pmu_plan().notice(),
            self.settings
                .drives
                .iter()
                .any(is_async)
                .then_some("io_engine Async is served as Sync is, by a thread for each drive"),
        ];
        for difference in differences.into_iter().flatten() {
            self.reporter.log.write(Level::Warn, MACHINE, difference);
        }
    }

    /// Does what is due, and returns how long until the next thing is.
    pub fn keep_time(&mut self) -> Option<Duration> {
        let Live { vm, jobs } = self.live.as_mut()?;
        let next_job = jobs.advance(vm, &mut self.settings, &mut self.reporter);
        let next_flush = self.reporter.keep_time(vm, &self.settings);
        next_job.into_iter().chain(next_flush).min()
    }

    /// Syncs the drives, and writes the last of the metrics and of the log. Returns `result`, with
    /// any failure of that.
    pub fn finish(mut self, mut result: Result<End, Fault>) -> Result<End, Fault> {
        if let Some(Live { vm, .. }) = &self.live {
            let synced = vm.stop_and_sync(EXIT_PATIENCE);
            for message in refusals::messages(vm) {
                self.reporter.log.write(Level::Warn, MACHINE, message);
            }
            _ = self.reporter.flush(vm, &self.settings);
            if synced.is_err() || signals::caught().is_some() {
                // Dropping the machine would wait for a disk or a terminal that has stalled.
                mem::forget(Arc::clone(vm));
            }
            result = match (result, synced) {
                (result, Ok(())) => result,
                (Ok(_), Err(error)) => Err(error.into()),
                (Err(fault), Err(error)) => Err(Fault::new(format_args!("{fault}. Also, {error}"))),
            };
        }
        let log = &self.reporter.log;
        match &result {
            Ok(end) => log.write(Level::Info, PROCESS, format_args!("Exiting: {end}")),
            Err(fault) => log.write(Level::Error, PROCESS, format_args!("Exiting: {fault}")),
        }
        if let (Some(live), Some(signal)) = (self.live, signals::caught()) {
            live.jobs.interrupt(signal);
        }
        result
    }
}

fn needs_sync(drive: &tallyvm::Drive) -> bool {
    drive.cache == Cache::Writeback && !drive.read_only
}
