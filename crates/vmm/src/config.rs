//! The description of a machine, checked once.

mod balloon;
mod devices;
mod drive;
mod entropy;
mod interface;
mod rate_limit;
mod vsock;

use std::path::PathBuf;

use rustix::thread::CpuSet;

pub use balloon::Balloon;
pub use drive::{Cache, Drive};
pub use entropy::Entropy;
pub use interface::{Interface, Ipv4Settings, MacAddress};
pub use rate_limit::{RateLimit, TokenBucket};
pub use vsock::Vsock;

use crate::error::{Error, Result};
use crate::input::Input;
use crate::pmu;
use crate::program::{self, Job, Program};
use crate::x86::cmdline::Cmdline;
use crate::x86::kernel::Kernel;
use crate::x86::layout::{self, MIB};

const MAX_CPUS: u8 = 32;
const MAX_MEMORY_MIB: u64 = 4 << 20;

/// What Linux needs to reach a small program, beyond its image and the initrd.
const WORKING_MEMORY: u64 = 32 * MIB;
const WORKING_MEMORY_PER_CPU: u64 = MIB;

/// A machine's settings, before they are checked. [`Config::builder`] makes one.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConfigBuilder {
    kernel: PathBuf,
    initrd: Option<PathBuf>,
    cmdline: Cmdline,
    cpus: u32,
    has_smt: bool,
    has_keyboard: bool,
    memory_mib: u64,
    pmu: pmu::Request,
    pin: Vec<usize>,
    drives: Vec<Drive>,
    interfaces: Vec<Interface>,
    vsock: Option<Vsock>,
    entropy: Option<Entropy>,
    balloon: Option<Balloon>,
    program: Option<Program>,
}

/// A checked description of a machine. Any number of VMs can start from one.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) kernel: Kernel,
    pub(crate) initrd: Option<Input>,
    pub(crate) cmdline: String,
    pub(crate) cpus: u8,
    pub(crate) has_smt: bool,
    pub(crate) has_keyboard: bool,
    pub(crate) memory: u64,
    pub(crate) pmu: pmu::Request,
    pub(crate) pin: Vec<usize>,
    /// The root comes first.
    pub(crate) drives: Vec<Drive>,
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) vsock: Option<Vsock>,
    pub(crate) entropy: Option<Entropy>,
    pub(crate) balloon: Option<Balloon>,
    pub(crate) job: Option<Job>,
}

impl ConfigBuilder {
    /// Sets the initial RAM disk. A program's files are unpacked over it.
    pub fn initrd(mut self, path: impl Into<PathBuf>) -> Self {
        self.initrd = Some(path.into());
        self
    }

    /// Sets kernel arguments. They follow the built-in ones, and so override them.
    pub fn cmdline(mut self, arguments: impl Into<String>) -> Self {
        self.cmdline.added = arguments.into();
        self
    }

    /// Replaces the built-in kernel arguments, with the meaning of Firecracker's `boot_args`.
    ///
    /// `pci=off`, the root drive's arguments and the addresses of the virtio devices are added,
    /// ahead of any `--`. Without `reboot=panic_warm` a panic ends the machine as a reboot, or,
    /// without `panic=`, not at all. As the guest need not be Linux, its memory only has to hold
    /// the kernel and the initrd, unless it is to run a program.
    pub fn boot_args(mut self, arguments: impl Into<String>) -> Self {
        self.cmdline.boot_args = Some(arguments.into());
        self
    }

    /// Adds a PS/2 keyboard, for [`Vm::send_ctrl_alt_del`](crate::Vm::send_ctrl_alt_del).
    pub fn keyboard(mut self, has_keyboard: bool) -> Self {
        self.has_keyboard = has_keyboard;
        self
    }

    /// Tells the guest that each pair of vCPUs is the two threads of a core. Their number must
    /// then be even, or 1. It does not change where they run.
    pub fn smt(mut self, has_smt: bool) -> Self {
        self.has_smt = has_smt;
        self
    }

    /// Sets the number of vCPUs, from 1 (the default) to 32.
    pub fn cpus(mut self, count: u32) -> Self {
        self.cpus = count;
        self
    }

    /// Sets the size of memory, 256 MiB by default. The host backs only what the guest touches.
    pub fn memory_mib(mut self, size: u64) -> Self {
        self.memory_mib = size;
        self
    }

    /// Asks for a PMU. By default the guest has none.
    pub fn pmu(mut self, request: pmu::Request) -> Self {
        self.pmu = request;
        self
    }

    /// Places each vCPU on the next of these host CPUs, starting over when they run out.
    ///
    /// With NMI passthrough all of them must be able to arm. Unpinned vCPUs then share those CPUs
    /// that can, among the ones on which the thread that starts the VM may run.
    pub fn pin(mut self, host_cpus: impl IntoIterator<Item = usize>) -> Self {
        self.pin = host_cpus.into_iter().collect();
        self
    }

    /// Adds a disk. Linux names them `/dev/vda` and onward: the root, then the rest in this order.
    pub fn drive(mut self, drive: Drive) -> Self {
        let place = if drive.root { 0 } else { self.drives.len() };
        self.drives.insert(place, drive);
        self
    }

    /// Adds a network interface. Linux names them `eth0` and onward, in this order.
    pub fn interface(mut self, interface: Interface) -> Self {
        self.interfaces.push(interface);
        self
    }

    /// Joins the guest's vsock to Unix sockets. A program's agent shares the device, and takes the
    /// first call to the host's port 1024.
    pub fn vsock(mut self, vsock: Vsock) -> Self {
        self.vsock = Some(vsock);
        self
    }

    /// Gives the guest an entropy device.
    pub fn entropy(mut self, entropy: Entropy) -> Self {
        self.entropy = Some(entropy);
        self
    }

    /// Gives the guest a balloon.
    pub fn balloon(mut self, balloon: Balloon) -> Self {
        self.balloon = Some(balloon);
        self
    }

    /// Boots into the agent, ready for [`Vm::run_program`](crate::Vm::run_program).
    pub fn program(mut self, program: Program) -> Self {
        self.program = Some(program);
        self
    }

    /// Checks what [`build`](Self::build) can without opening a file.
    pub fn check(&self) -> Result<()> {
        let cpus = self.cpu_count()?;
        if self.has_smt && cpus > 1 && cpus % 2 == 1 {
            return invalid(format!(
                "with SMT a guest has one vCPU or an even number, not {cpus}"
            ));
        }
        if self.memory_mib > MAX_MEMORY_MIB {
            return invalid(format!(
                "a guest has at most {MAX_MEMORY_MIB} MiB of memory, not {} MiB",
                self.memory_mib
            ));
        }
        if let Some(cpu) = self.pin.iter().find(|&&cpu| cpu >= CpuSet::MAX_CPU) {
            return invalid(format!(
                "cannot pin a vCPU to CPU {cpu}; choose CPUs below {}",
                CpuSet::MAX_CPU
            ));
        }
        devices::check_count(self.device_count())?;
        devices::check_drives(&self.drives, self.program.is_some())?;
        devices::check_interfaces(&self.interfaces, self.program.is_some())?;
        self.vsock.iter().try_for_each(Vsock::check)?;
        (self.balloon.iter()).try_for_each(|balloon| balloon.check(self.memory_mib))?;
        Ok(self.pmu.check().map_err(pmu::Error::from)?)
    }

    /// Checks the settings and the files that they name. This needs no KVM.
    pub fn build(self) -> Result<Config> {
        self.check()?;
        self.drives.iter().try_for_each(Drive::check)?;
        let (cpus, device_count) = (self.cpu_count()?, self.device_count());
        let kernel = Kernel::inspect(self.kernel)?;
        let job = (self.program)
            .map(|program| Job::prepare(program, &self.drives, &self.interfaces))
            .transpose()?;
        let root = self.drives.first().filter(|drive| drive.root);
        // The agent mounts the root disk itself.
        let arguments = match job {
            Some(_) => Some(program::KERNEL_ARGUMENTS.into()),
            None => root.map(Drive::root_arguments),
        };
        let is_surely_linux = self.cmdline.boot_args.is_none() || job.is_some();
        let config = Config {
            cmdline: self
                .cmdline
                .build(&kernel, arguments.as_slice(), device_count)?,
            kernel,
            initrd: (self.initrd)
                .map(|path| Input::check(path, "read the initrd"))
                .transpose()?,
            cpus,
            has_smt: self.has_smt,
            has_keyboard: self.has_keyboard,
            memory: self.memory_mib * MIB,
            pmu: self.pmu,
            pin: self.pin,
            drives: self.drives,
            interfaces: self.interfaces,
            vsock: self.vsock,
            entropy: self.entropy,
            balloon: self.balloon,
            job,
        };
        config.check_memory(is_surely_linux)?;
        Ok(config)
    }

    fn cpu_count(&self) -> Result<u8> {
        match u8::try_from(self.cpus) {
            Ok(count @ 1..=MAX_CPUS) => Ok(count),
            _ => invalid(format!(
                "a guest has 1 to {MAX_CPUS} vCPUs, not {}",
                self.cpus
            )),
        }
    }

    fn device_count(&self) -> usize {
        self.drives.len()
            + self.interfaces.len()
            + usize::from(self.vsock.is_some() || self.program.is_some())
            + usize::from(self.entropy.is_some())
            + usize::from(self.balloon.is_some())
    }
}

impl Config {
    /// Starts describing a machine that boots `kernel`, an ELF file or a bzImage.
    pub fn builder(kernel: impl Into<PathBuf>) -> ConfigBuilder {
        ConfigBuilder {
            kernel: kernel.into(),
            initrd: None,
            cmdline: Cmdline::default(),
            cpus: 1,
            has_smt: false,
            has_keyboard: false,
            memory_mib: 256,
            pmu: pmu::Request::new(pmu::Mode::Off),
            pin: Vec::new(),
            drives: Vec::new(),
            interfaces: Vec::new(),
            vsock: None,
            entropy: None,
            balloon: None,
            program: None,
        }
    }

    /// The size of the user's initrd and of the program's archive, which follows it.
    pub(crate) fn ramdisk_sizes(&self) -> (u64, u64) {
        let initrd = self.initrd.as_ref().map_or(0, |initrd| initrd.size);
        match &self.job {
            // Linux looks for a further archive only at a multiple of four bytes.
            Some(job) => (initrd.next_multiple_of(4), job.archive.size()),
            None => (initrd, 0),
        }
    }

    fn check_memory(&self, must_suit_linux: bool) -> Result<()> {
        let (initrd, archive) = self.ramdisk_sizes();
        let ramdisk = initrd.saturating_add(archive);
        let kernel_end = self.kernel.end.next_multiple_of(MIB);
        let room = layout::RAMDISK_LIMIT - kernel_end;
        if ramdisk > room {
            return invalid(format!(
                "the initrd and the files for the guest come to {} MiB; at most {} MiB can be loaded",
                ramdisk.div_ceil(MIB),
                room / MIB
            ));
        }
        // Linux unpacks the whole ramdisk before it frees any of it.
        let used = self.kernel.end
            + 2 * ramdisk
            + WORKING_MEMORY
            + WORKING_MEMORY_PER_CPU * u64::from(self.cpus);
        let needed = match must_suit_linux {
            // It also spends 64 bytes on describing each page, and holds a little in reserve.
            true => used + used / 32,
            false => kernel_end + ramdisk,
        };
        if self.memory < needed {
            return Err(Error::TooLittleMemory {
                given_mib: self.memory / MIB,
                needed_mib: needed.div_ceil(MIB),
            });
        }
        Ok(())
    }
}

fn invalid<T>(message: String) -> Result<T> {
    Err(Error::Config(message))
}
