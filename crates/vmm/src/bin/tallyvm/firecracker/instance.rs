//! The one VM of the process, before and after boot, and what a client may do to it when.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{json, to_value};
use tallyvm::sandbox::Role;
use tallyvm::{Exit, Vm, VmBuilder};
use tallyvm_api::log::{API, Level, MACHINE, PROCESS};
use tallyvm_api::model::{Drive, IoEngine, LoadSnapshot};
use tallyvm_api::{
    At, Call, FIRECRACKER_VERSION, Fault, Lack, Query, Reply, Request, Setting, Settings,
    open_output,
};

use super::console::{self, Lossy};
use super::flags::Flags;
use super::reporter::Reporter;
use super::{live, snapshots, translate};
use crate::terminal::RawMode;

pub struct Instance<'a> {
    flags: &'a Flags,
    settings: Settings,
    serial_path: Option<PathBuf>,
    pub reporter: Reporter,
    vm: Option<Vm>,
    _raw_mode: Option<RawMode>,
}

impl<'a> Instance<'a> {
    pub fn new(flags: &'a Flags) -> Result<Self, Fault> {
        let mut instance = Self {
            flags,
            settings: Settings::default(),
            serial_path: None,
            reporter: Reporter::new(&flags.id)?,
            vm: None,
            _raw_mode: None,
        };
        (flags.settings()).try_for_each(|setting| instance.set(setting))?;
        Ok(instance)
    }

    pub fn vm(&self) -> Option<&Vm> {
        self.vm.as_ref()
    }

    pub fn answer(&mut self, request: &Request) -> Reply {
        let call = Call::parse(request);
        self.reporter.metrics.count_request(request, call.is_ok());
        let reply = call.and_then(|call| self.carry_out(call));
        let log = &self.reporter.log;
        match &reply {
            Ok(_) => log.write(Level::Info, API, format_args!("{request}: done")),
            Err(fault) => log.write(Level::Error, API, format_args!("{request}: {fault}")),
        }
        reply
    }

    fn carry_out(&mut self, call: Call) -> Reply {
        match (call, &self.vm) {
            (Call::Get(query), _) => self.get(query),
            (Call::Set(setting), None) => self.set(setting).map(|()| None),
            (Call::Start, None) => self.start().map(|()| None),
            (Call::Load(request), None) => self.load(&request).map(|()| None),
            (Call::Update(update), Some(vm)) => {
                live::update(vm, update, &mut self.settings, &mut self.reporter)
            }
            (Call::Set(Setting::Drive(_) | Setting::Interface(_)), Some(_)) => {
                Err(Lack::Hotplug.into())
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
                "state": match &self.vm {
                    None => "Not started",
                    Some(vm) if vm.is_paused() => "Paused",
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
            Setting::Logger(logger) => self.reporter.log.configure(&logger)?,
            Setting::Metrics(output) => self.reporter.metrics.configure(&output, &self.flags.id)?,
            Setting::Serial(serial) if serial.rate_limiter.is_some() => {
                return Err(Lack::SerialRateLimit).at("rate_limiter");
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
        self.launch(match boot_timer {
            Some(boot_timer) => Vm::builder(&config).on_boot_signal(boot_timer),
            None => Vm::builder(&config),
        })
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
        self.launch(Vm::restore(&snapshot).paused(!request.resume_vm))?;
        self.settings = snapshots::settings(snapshot.machine());
        (self.reporter).note_duration(["load_snapshot", "vmm_load_snapshot"], start);
        Ok(())
    }

    fn launch(&mut self, builder: VmBuilder<'_>) -> Result<(), Fault> {
        let (output, input) = match &self.serial_path {
            Some(path) => (open_output(path).at("serial.serial_out_path")?, None),
            None => (console::output()?, console::input()?),
        };
        let output = Lossy(output, Arc::clone(&self.reporter.console));
        let mut builder = builder.console_output(output);
        if let Some(input) = &input {
            builder = builder.console_input(input.try_clone()?);
        }
        if !self.flags.no_seccomp {
            builder = builder
                .sandbox(true)
                .confine_caller(match self.flags.no_api {
                    true => &[Role::Owner],
                    false => &[Role::Owner, Role::Files, Role::Server, Role::Snapshots],
                });
        }
        let vm = builder.start().map_err(translate::blame)?;
        self.log_differences(&vm);
        self._raw_mode = input.and_then(RawMode::enter);
        self.vm = Some(vm);
        Ok(())
    }

    /// Where the machine is not quite what was asked for.
    fn log_differences(&self, vm: &Vm) {
        let is_async = |drive: &Drive| drive.io_engine == Some(IoEngine::Async);
        let differences = [
            vm.pmu_plan().notice(),
            (self.settings.drives.iter().any(is_async))
                .then_some("io_engine Async is served as Sync is, by a thread for each drive"),
        ];
        for difference in differences.into_iter().flatten() {
            self.reporter.log.write(Level::Warn, MACHINE, difference);
        }
    }

    /// Does what is due, and returns how long until the next thing is.
    pub fn keep_time(&mut self) -> Option<Duration> {
        self.reporter.keep_time(self.vm.as_ref()?, &self.settings)
    }

    /// Writes the last of the metrics and of the log.
    pub fn finish(mut self, result: &Result<Exit, Fault>) {
        if let Some(vm) = &self.vm {
            _ = self.reporter.flush(vm, &self.settings);
        }
        let log = &self.reporter.log;
        match result {
            Ok(exit) => log.write(Level::Info, PROCESS, format_args!("Exiting: {exit}")),
            Err(fault) => log.write(Level::Error, PROCESS, format_args!("Exiting: {fault}")),
        }
    }
}
