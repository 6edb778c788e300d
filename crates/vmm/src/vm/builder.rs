//! Makes a machine, to boot or from a snapshot.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use rustix::io::Errno;
use tallyvm_vpmu as pmu;

use super::config::Config;
use super::machine::{Vcpu, Vm};
use super::restore;
use super::snapshotter::Snapshotter;
use crate::arch::x86::{self, BootImage, Processor, layout};
use crate::client::{AgentClient, Guest};
use crate::config::Machine;
use crate::devices::DeviceManager;
use crate::devices::legacy::{BootSignal, Legacy, LegacyState};
use crate::devices::virtio::{Attacher, vsock};
use crate::error::{Context, Result};
use crate::memory::{self, Anonymous, Backend, GuestRam, Shared};
use crate::runtime::vcpu::{self, VcpuRunner};
use crate::runtime::{Observation, Probe, Refusals, Threads, placement};
use crate::sandbox::{self, Role};
use crate::snapshot::Snapshot;

/// Sets a machine's console and sandbox, and starts it. [`Vm::builder`] and [`Vm::restore`] make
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
        let origin = self.origin;
        let machine = origin.machine();
        // Declared first so that it is dropped last, on every path.
        let memory = origin.map_memory()?;
        let (kvm, mut plan) = x86::open_kvm(&machine.pmu)?;
        if let Some(snapshot) = origin.snapshot() {
            plan.narrow_to(&snapshot.state.processor.cpuid()?);
        }
        let host_cpus = placement::choose(&mut plan, machine.cpu_count().into(), &machine.pin)?;
        let plan = Arc::new(plan);
        let fd = create_vm(&kvm)?;
        plan.configure_vm(&fd)?;
        x86::set_spin_boost(&fd, machine.spin_boost)?;
        x86::set_emulator_filter(&kvm, &fd, machine.emulator_filter)?;
        // SAFETY: `memory` outlives `fd` and the vCPUs' threads, here and in `Vm`.
        unsafe { memory::attach(&fd, &memory)? };
        x86::create_chipset(&fd, machine.chipset)?;
        let (processor, vcpu_fds) = origin.create_vcpus(&kvm, &fd, &plan)?;
        let processor = Arc::new(processor);

        let mut threads = Threads::new(self.is_sandboxed)?;
        // The guest runs only once every thread has started, and is in the sandbox.
        threads.lifecycle.pause(Duration::ZERO);
        let saved_devices = origin.snapshot().map(|it| &it.state.devices);
        let legacy = Legacy::new(
            &fd,
            &memory,
            machine,
            saved_devices.map_or(&LegacyState::default(), |it| &it.legacy),
            self.console_output,
            self.on_boot_signal,
        )?;
        if let Some(input) = self.console_input {
            legacy.console.feed_from(input, &mut threads)?;
        }
        let slots = saved_devices.map(|it| it.slots()).unwrap_or_default();
        let attacher = Attacher::new(&fd, &memory, &mut threads, machine.chipset, slots);
        let devices = DeviceManager::new(machine, legacy, attacher)?;
        origin.load(&fd, &memory, &processor, &devices)?;

        let mut snapshotter = origin.snapshotter(Arc::clone(&processor));
        let observation = Observation::new(&fd, &memory);
        let refusals = Arc::new(Refusals::new(machine.emulator_filter));
        let mut vcpus = Vec::new();
        for (index, vcpu) in (0..machine.cpu_count()).zip(vcpu_fds) {
            let statistics = pmu::Statistics::open(&vcpu)?;
            let runner = VcpuRunner {
                vcpu,
                bus: devices.bus(),
                processor: Arc::clone(&processor),
                plan: Arc::clone(&plan),
                states: snapshotter.add_vcpu(),
                probe: Probe::new(&observation, index.into()),
                refusals: Arc::clone(&refusals),
                is_settled: false,
            };
            let cpus = host_cpus.iter().cycle().nth(index.into()).cloned();
            let (thread_id, meter) =
                vcpu::spawn(&mut threads, index, runner, cpus, origin.pmu(index))?;
            vcpus.push(Vcpu {
                thread_id,
                statistics,
                meter,
            });
        }
        let agent = agent_client(machine, &plan, &devices, &threads, self.agent_timeout)?;

        log::debug!(
            "made a machine with {} vCPUs, {} MiB and the PMU mode {:?}",
            machine.cpus,
            machine.memory_mib,
            machine.pmu.mode
        );
        if let Some(notice) = plan.notice() {
            log::info!("{notice}");
        }
        if let Some(roles) = &self.caller_roles {
            sandbox::confine(roles)?;
        }
        if !self.is_paused {
            threads.lifecycle.resume();
        }
        Ok(Vm {
            threads,
            vcpus,
            devices,
            agent,
            machine: Mutex::new(machine.clone()),
            snapshotter: Mutex::new(snapshotter),
            observation,
            refusals,
            metered_before: origin
                .snapshot()
                .and_then(Snapshot::metered)
                .unwrap_or_default(),
            plan,
            fd,
            memory,
        })
    }
}

pub(super) fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    let create = || {
        kvm.create_vm()
            .map_err(|it| Errno::from_raw_os_error(it.errno()))
    };
    rustix::io::retry_on_intr(create).context("create a VM")
}

fn agent_client(
    machine: &Machine,
    plan: &pmu::Plan,
    devices: &DeviceManager,
    threads: &Threads,
    timeout: Duration,
) -> Result<Option<AgentClient>> {
    let Some(vsock) = devices.get(vsock::NAME).filter(|_| machine.has_agent) else {
        return Ok(None);
    };
    let writable = machine.shares.iter().filter(|share| !share.read_only);
    let guest = Guest {
        lifecycle: Arc::clone(&threads.lifecycle),
        console: Arc::clone(&devices.legacy().console),
        cpus: machine.cpus,
        has_topdown: plan.has_topdown(),
        max_file_size: machine.memory(),
        writable_shares: writable.map(|share| share.directory.clone()).collect(),
    };
    AgentClient::new(Arc::clone(vsock), guest, timeout).map(Some)
}

/// The steps in which a boot and a restore differ.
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

    fn map_memory(self) -> Result<GuestRam> {
        let backend: &dyn Backend = match self {
            Self::Boot(config) if !config.machine.shares.is_empty() => &Shared,
            Self::Boot(_) => &Anonymous,
            Self::Restore(snapshot) => &*snapshot.memory,
        };
        let machine = self.machine();
        let ranges = layout::ram_ranges(machine.memory());
        memory::map(ranges, backend, machine.tracks_dirty_pages)
    }

    fn create_vcpus(
        self,
        kvm: &Kvm,
        vm: &VmFd,
        plan: &pmu::Plan,
    ) -> Result<(Processor, Vec<VcpuFd>)> {
        let offered = x86::features(kvm, plan)?;
        match self {
            Self::Boot(config) => {
                let vcpus = x86::create_vcpus(vm, plan, &offered, &config.machine)?;
                x86::prepare_boot(&vcpus, config.kernel.entry)?;
                Ok((Processor::describe(kvm, &offered, &vcpus)?, vcpus))
            }
            Self::Restore(snapshot) => restore::vcpus(snapshot, vm, plan, &offered),
        }
    }

    /// Puts in the kernel, or the devices' state.
    fn load(
        self,
        vm: &VmFd,
        memory: &GuestRam,
        processor: &Processor,
        devices: &DeviceManager,
    ) -> Result<()> {
        match self {
            Self::Boot(config) => {
                let image = BootImage {
                    kernel: &config.kernel,
                    cmdline: &config.cmdline,
                    ramdisk_size: config.ramdisk_size(),
                    write_ramdisk: &|to| config.write_ramdisk(to),
                };
                x86::load(
                    memory,
                    &image,
                    &config.machine,
                    processor,
                    &devices.virtio_slots(),
                )
            }
            Self::Restore(snapshot) => {
                restore::devices(snapshot, devices)?;
                restore::announce_clone(vm, memory)
            }
        }
    }

    fn snapshotter(self, processor: Arc<Processor>) -> Snapshotter {
        match self {
            Self::Boot(config) => {
                let files = config.input_paths().into_iter().map(PathBuf::from);
                Snapshotter::new(processor, None, files.collect())
            }
            Self::Restore(snapshot) => {
                Snapshotter::new(processor, Some(snapshot.lineage.clone()), Vec::new())
            }
        }
    }

    fn pmu(self, vcpu: u8) -> Option<pmu::Registers> {
        let saved = self.snapshot()?.state.vcpus.get(usize::from(vcpu))?;
        Some(saved.pmu.clone())
    }
}
