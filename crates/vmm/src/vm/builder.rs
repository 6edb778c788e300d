//! Makes a machine, to boot or from a snapshot.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use rustix::io::Errno;

use super::{Devices, SmallDevices, Vcpu, Vm};
use crate::agent::Agent;
use crate::devices::{BootSignal, Bus, Legacy, LegacyState};
use crate::error::{Context, Result};
use crate::lifecycle::Threads;
use crate::sandbox::{self, Role};
use crate::snapshot::Camera;
use crate::vcpu::{self, Runner};
use crate::x86::memory::GuestMemoryMmap;
use crate::x86::{self, Processor};
use crate::{Config, Machine, Snapshot, host, placement, pmu};

/// Connects a machine to its surroundings and starts it. [`Vm::builder`] and [`Vm::restore`] make
/// one.
#[must_use]
pub struct VmBuilder<'a> {
    origin: Origin<'a>,
    console_output: Box<dyn Write + Send>,
    console_input: Option<OwnedFd>,
    agent_timeout: Duration,
    on_boot_signal: BootSignal,
    is_paused: bool,
    is_sandboxed: bool,
    caller_roles: Option<Vec<Role>>,
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    Boot(&'a Config),
    Restore(&'a Snapshot),
}

impl Vm {
    /// Prepares to boot a machine. By default its console has no input, and its output is dropped.
    pub fn builder(config: &Config) -> VmBuilder<'_> {
        VmBuilder::new(Origin::Boot(config))
    }

    /// Prepares to make a clone of the machine in `snapshot`, which goes on from where that was.
    pub fn restore(snapshot: &Snapshot) -> VmBuilder<'_> {
        VmBuilder::new(Origin::Restore(snapshot))
    }
}

impl<'a> VmBuilder<'a> {
    fn new(origin: Origin<'a>) -> Self {
        Self {
            origin,
            console_output: Box::new(io::sink()),
            console_input: None,
            agent_timeout: Duration::from_secs(120),
            on_boot_signal: Box::new(|| ()),
            is_paused: false,
            is_sandboxed: false,
            caller_roles: None,
        }
    }

    /// Sends what the guest writes to its serial port (COM1) to `output`.
    ///
    /// A vCPU's thread makes the call: while it blocks, so do that vCPU and dropping the machine.
    /// If it fails, the machine ends.
    pub fn console_output(mut self, output: impl Write + Send + 'static) -> Self {
        self.console_output = Box::new(output);
        self
    }

    /// Feeds the guest's serial port from `input`, such as a pipe or a terminal.
    pub fn console_input(mut self, input: impl Into<OwnedFd>) -> Self {
        self.console_input = Some(input.into());
        self
    }

    /// Sets how long a call waits for the guest's agent to boot and answer, and how long one that
    /// runs no command may take in all. The default is two minutes.
    pub fn agent_timeout(mut self, timeout: Duration) -> Self {
        self.agent_timeout = timeout;
        self
    }

    /// Leaves the machine paused, until [`Vm::resume`].
    pub fn paused(mut self, is_paused: bool) -> Self {
        self.is_paused = is_paused;
        self
    }

    /// Calls `notify` whenever the guest writes the byte 123 to the address 0xc0000000, which is
    /// how a guest made for Firecracker's boot timer says that it has booted.
    ///
    /// A vCPU's thread makes the call, so it should not block.
    pub fn on_boot_signal(mut self, notify: impl Fn() + Send + Sync + 'static) -> Self {
        self.on_boot_signal = Box::new(notify);
        self
    }

    /// Puts the machine's threads in the [sandbox](crate::sandbox), which by default they are not.
    /// Your code that they call, such as the console's output, may then only allocate, take locks
    /// and write to descriptors that are open.
    pub fn sandbox(mut self, is_on: bool) -> Self {
        self.is_sandboxed = is_on;
        self
    }

    /// Has [`start`](Self::start) [confine](sandbox::confine) the calling thread to `roles`, once
    /// the machine is made and before the guest runs.
    pub fn confine_caller(mut self, roles: &[Role]) -> Self {
        self.caller_roles = Some(roles.into());
        self
    }

    /// Makes the machine and sets it running. If this fails, the guest has not run at all.
    pub fn start(self) -> Result<Vm> {
        let (origin, machine) = (self.origin, self.origin.machine());
        // Declared first so that it is dropped last, on every path.
        let memory = origin.memory()?;
        let (kvm, plan) = host::open(&machine.pmu)?;
        let (places, plan) = (placement::choose(&plan, &machine.pin)?, Arc::new(plan));
        let vm = rustix::io::retry_on_intr(|| {
            kvm.create_vm()
                .map_err(|e| Errno::from_raw_os_error(e.errno()))
        })
        .context("create a VM")?;
        plan.configure_vm(&vm)?;
        // SAFETY: `memory` outlives `vm` and the vCPUs' threads, here and in `Vm`.
        unsafe { x86::memory::attach(&vm, &memory)? };
        machine.chipset.create(&vm)?;
        let (processor, fds) = origin.vcpus(&kvm, &vm, &plan)?;

        let fresh = LegacyState::default();
        let state = origin.snapshot().map_or(&fresh, Snapshot::legacy);
        let (output, on_boot_signal) = (self.console_output, self.on_boot_signal);
        let legacy = Legacy::new(&vm, &memory, machine, state, output, on_boot_signal)?;
        let mut bus = Bus::new(legacy, &memory);
        let mut threads = Threads::new(self.is_sandboxed)?;
        // The guest runs only once every thread has started, and is in the sandbox.
        threads.lifecycle.pause(Duration::ZERO);
        if let Some(input) = self.console_input {
            bus.legacy.console.feed_from(input, &mut threads)?;
        }
        let devices = Devices::attach(machine, &vm, &mut bus, &mut threads)?;
        let small_devices = SmallDevices::attach(machine, &vm, &mut bus, &mut threads)?;
        match origin {
            Origin::Boot(config) => x86::load(&memory, config, &processor, &bus.virtio_slots())?,
            Origin::Restore(it) => it.restore_devices(&vm, &memory, &bus, &small_devices)?,
        }

        let (bus, processor) = (Arc::new(bus), Arc::new(processor));
        let mut camera = Camera::new(
            Arc::clone(&processor),
            origin.snapshot(),
            origin.boot_files(),
        );
        let mut vcpus = Vec::new();
        for (index, vcpu) in (0..machine.cpu_count()).zip(fds) {
            let (statistics, (states, receiver)) = (pmu::Statistics::open(&vcpu)?, mpsc::channel());
            camera.vcpus.push(receiver);
            let runner = Runner {
                vcpu,
                bus: Arc::clone(&bus),
                processor: Arc::clone(&processor),
                plan: Arc::clone(&plan),
                states,
                is_settled: false,
            };
            let host_cpus = places.iter().cycle().nth(index.into()).cloned();
            let saved = origin.snapshot().and_then(|it| it.pmu_registers(index));
            vcpus.push(Vcpu {
                statistics,
                thread_id: vcpu::spawn(&mut threads, index, runner, host_cpus, saved)?,
            });
        }
        let agent = (machine.has_agent).then(|| Agent::new(self.agent_timeout, machine.memory()));
        let agent = agent.transpose()?;
        (self.caller_roles.as_deref()).map_or(Ok(()), sandbox::confine)?;
        if !self.is_paused {
            threads.lifecycle.resume();
        }
        Ok(Vm {
            threads,
            vcpus,
            bus,
            devices,
            small_devices,
            agent,
            machine: Mutex::new(machine.clone()),
            camera: Mutex::new(camera),
            plan,
            vm,
            memory,
        })
    }
}

impl<'a> Origin<'a> {
    fn machine(self) -> &'a Machine {
        match self {
            Self::Boot(config) => &config.machine,
            Self::Restore(snapshot) => snapshot.machine(),
        }
    }

    fn snapshot(self) -> Option<&'a Snapshot> {
        match self {
            Self::Boot(_) => None,
            Self::Restore(snapshot) => Some(snapshot),
        }
    }

    fn boot_files(self) -> Vec<PathBuf> {
        match self {
            Self::Boot(config) => config.input_paths().into_iter().map(Into::into).collect(),
            Self::Restore(_) => Vec::new(),
        }
    }

    fn memory(self) -> Result<GuestMemoryMmap> {
        let (size, tracks) = (self.machine().memory(), self.machine().tracks_dirty_pages);
        match self {
            Self::Boot(_) => x86::memory::allocate(size, tracks),
            Self::Restore(snapshot) => x86::memory::clone_of(&snapshot.memory, size, tracks),
        }
    }

    fn vcpus(self, kvm: &Kvm, vm: &VmFd, plan: &pmu::Plan) -> Result<(Processor, Vec<VcpuFd>)> {
        let offered = x86::features(kvm, plan)?;
        match self {
            Self::Boot(config) => {
                let vcpus = x86::create_vcpus(vm, plan, &offered, &config.machine)?;
                x86::prepare_boot(&vcpus, config.kernel.entry)?;
                Ok((Processor::describe(kvm, &offered, &vcpus)?, vcpus))
            }
            Self::Restore(snapshot) => snapshot.restore_vcpus(vm, plan, &offered),
        }
    }
}
