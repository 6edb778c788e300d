//! Makes a machine from its configuration, and controls it.

mod devices;
mod small_devices;

use std::fmt;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::VmFd;
use rustix::io::Errno;
use vm_memory::GuestMemoryMmap;

use crate::devices::{BootSignal, Bus, Legacy};
use crate::error::{Context, Error, Result};
use crate::lifecycle::{Exit, Threads, lock};
use crate::program::{Finished, Session};
use crate::sandbox::{self, Role};
use crate::{Config, host, placement, pmu, vcpu, x86};
use devices::Devices;
use small_devices::SmallDevices;

/// Connects a machine to its surroundings and starts it. [`Vm::builder`] makes one.
#[must_use]
pub struct VmBuilder<'a> {
    config: &'a Config,
    console_output: Box<dyn Write + Send>,
    console_input: Option<OwnedFd>,
    boot_timeout: Duration,
    on_boot_signal: BootSignal,
    is_sandboxed: bool,
    caller_roles: Option<Vec<Role>>,
}

/// A running machine. Dropping it stops the guest and frees all that it held.
///
/// Every method takes `&self`, so one thread can stop a machine that another waits for.
pub struct Vm {
    // Fields drop in this order: nothing may run the guest once its memory is unmapped.
    pub(crate) threads: Threads,
    vcpus: Vec<Vcpu>,
    bus: Arc<Bus>,
    devices: Devices,
    small_devices: SmallDevices,
    session: Mutex<Option<Session>>,
    plan: pmu::Plan,
    vm: VmFd,
    _memory: GuestMemoryMmap,
}

/// One of a machine's processors.
#[derive(Debug)]
pub struct Vcpu {
    thread_id: i32,
    statistics: pmu::Statistics,
}

impl VmBuilder<'_> {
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

    /// Sets how long [`Vm::run_program`] waits for the guest to boot: two minutes by default.
    pub fn boot_timeout(mut self, timeout: Duration) -> Self {
        self.boot_timeout = timeout;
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
        let config = self.config;
        // Declared first so that it is dropped last, on every path.
        let memory = x86::memory::allocate(config.memory)?;
        let (kvm, plan) = host::open(&config.pmu)?;
        let places = placement::choose(&plan, &config.pin)?;
        let vm = rustix::io::retry_on_intr(|| {
            kvm.create_vm()
                .map_err(|e| Errno::from_raw_os_error(e.errno()))
        })
        .context("create a VM")?;
        plan.configure_vm(&vm)?;
        // SAFETY: `memory` outlives `vm` and the vCPUs' threads, here and in `Vm`.
        unsafe { x86::memory::attach(&vm, &memory)? };
        let vcpus = x86::create_vcpus(&kvm, &vm, &plan, config)?;

        let (output, on_boot_signal) = (self.console_output, self.on_boot_signal);
        let legacy = Legacy::new(&vm, &memory, config, output, on_boot_signal)?;
        let mut bus = Bus::new(legacy, &memory);
        let mut threads = Threads::new(self.is_sandboxed)?;
        // The guest runs only once every thread has started, and is in the sandbox.
        threads.lifecycle.pause(Duration::ZERO);
        if let Some(input) = self.console_input {
            bus.legacy.console.feed_from(input, &mut threads)?;
        }
        let devices = Devices::attach(config, &vm, &mut bus, &mut threads)?;
        let (mut session, mut agent) = (None, None);
        if let Some(job) = &config.job {
            let (ours, devices) = UnixStream::pair().context("create a socket pair")?;
            agent = Some(devices);
            session = Some(Session {
                job: job.clone(),
                agent: ours,
                max_output_size: config.memory,
                boot_timeout: self.boot_timeout,
            });
        }
        let small_devices = SmallDevices::attach(config, agent, &vm, &mut bus, &mut threads)?;
        x86::load(&memory, config, &bus.virtio_slots())?;

        let bus = Arc::new(bus);
        let mut started = Vec::new();
        for (index, fd) in (0..config.cpus).zip(vcpus) {
            let host_cpus = places.iter().cycle().nth(index.into()).cloned();
            started.push(Vcpu {
                statistics: pmu::Statistics::open(&fd)?,
                thread_id: vcpu::spawn(&mut threads, index, fd, host_cpus, Arc::clone(&bus))?,
            });
        }
        (self.caller_roles.as_deref()).map_or(Ok(()), sandbox::confine)?;
        threads.lifecycle.resume();
        Ok(Vm {
            threads,
            vcpus: started,
            bus,
            devices,
            small_devices,
            session: Mutex::new(session),
            plan,
            vm,
            _memory: memory,
        })
    }
}

impl Vm {
    /// Prepares to start a machine. By default its console has no input, and its output is dropped.
    pub fn builder(config: &Config) -> VmBuilder<'_> {
        VmBuilder {
            config,
            console_output: Box::new(io::sink()),
            console_input: None,
            boot_timeout: Duration::from_secs(120),
            on_boot_signal: Box::new(|| ()),
            is_sandboxed: false,
            caller_roles: None,
        }
    }

    /// Runs the configuration's [`Program`](crate::Program), copies its output files back, and
    /// stops the machine. Without `stdin` the program's input is empty.
    ///
    /// If a writer reports a broken pipe, the program counts as killed by `SIGPIPE`.
    pub fn run_program(
        &self,
        stdin: Option<BorrowedFd<'_>>,
        mut stdout: impl Write,
        mut stderr: impl Write,
    ) -> Result<Finished> {
        let session = lock(&self.session).take().ok_or_else(|| {
            Error::Config("this VM has no program left to run; configure one for a new VM".into())
        })?;
        let (lifecycle, console) = (&self.threads.lifecycle, &self.bus.legacy.console);
        session.run(lifecycle, console, stdin, [&mut stdout, &mut stderr])
    }

    /// Waits for the machine to end.
    pub fn wait(&self) -> Result<Exit> {
        self.threads.lifecycle.wait()
    }

    /// Waits for the machine to end. Gives `None` if it still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>> {
        self.threads.lifecycle.wait_timeout(timeout)
    }

    /// Ends the machine at once, as pulling its plug would.
    pub fn stop(&self) {
        self.threads.lifecycle.end(Ok(Exit::Stopped));
    }

    /// Sends a non-maskable interrupt to the vCPU with this index, whether it is running or idle,
    /// and does not wait for the guest to take it.
    pub fn inject_nmi(&self, vcpu: usize) -> Result<()> {
        match u8::try_from(vcpu) {
            Ok(apic_id) if vcpu < self.vcpus.len() => x86::inject_nmi(&self.vm, apic_id),
            _ => Err(Error::Config(format!(
                "this VM has no vCPU {vcpu}; choose one below {}",
                self.vcpus.len()
            ))),
        }
    }

    /// Presses Ctrl-Alt-Del on the machine's [keyboard](crate::ConfigBuilder::keyboard), and does
    /// not wait for the guest. Most take it as a request to shut down and reboot.
    pub fn send_ctrl_alt_del(&self) -> Result<()> {
        self.bus.legacy.send_ctrl_alt_del()
    }

    /// The last lines that the guest wrote to its console, without control characters.
    pub fn console_tail(&self) -> String {
        self.bus.legacy.console.tail()
    }

    /// How the guest gets its PMU. Show its notice, if it has one, to the user.
    pub fn pmu_plan(&self) -> &pmu::Plan {
        &self.plan
    }

    /// The machine's processors, in the guest's order.
    pub fn vcpus(&self) -> &[Vcpu] {
        &self.vcpus
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Vm"))
            .field("vcpus", &self.vcpus)
            .finish_non_exhaustive()
    }
}

impl Vcpu {
    /// The ID of its thread, for `sched_setaffinity` and the like, until the machine ends.
    /// The threads are named `vcpu0`, `vcpu1` and so on.
    pub fn thread_id(&self) -> i32 {
        self.thread_id
    }

    /// KVM's statistics for this vCPU. They stay readable after the machine has ended.
    pub fn statistics(&self) -> &pmu::Statistics {
        &self.statistics
    }
}
