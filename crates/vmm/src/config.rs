//! The description of a machine, checked once.

mod balloon;
mod devices;
mod drive;
mod entropy;
mod interface;
mod machine;
mod rate_limit;
mod vsock;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub use balloon::Balloon;
pub use drive::{Cache, Drive};
pub use entropy::Entropy;
pub use interface::{Interface, Ipv4Settings, MacAddress};
pub use machine::Machine;
pub use rate_limit::{RateLimit, TokenBucket};
pub use vsock::Vsock;

use crate::error::{Error, Result};
use crate::input::Input;
use crate::pmu;
use crate::program::{self, Archive, Contents, modules};
use crate::x86::cmdline::Cmdline;
use crate::x86::kernel::Kernel;
use crate::x86::layout::{self, MIB};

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
    machine: Machine,
    contents: Contents,
    modules: Option<PathBuf>,
}

/// A checked description of a machine. Any number of VMs can start from one.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) kernel: Kernel,
    kernel_path: PathBuf,
    pub(crate) initrd: Option<Input>,
    pub(crate) cmdline: String,
    pub(crate) machine: Machine,
    /// The agent, and what goes with it.
    pub(crate) archive: Option<Archive>,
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
        self.machine.has_keyboard = has_keyboard;
        self
    }

    /// Tells the guest that each pair of vCPUs is the two threads of a core. Their number must
    /// then be even, or 1. It does not change where they run.
    pub fn smt(mut self, has_smt: bool) -> Self {
        self.machine.has_smt = has_smt;
        self
    }

    /// Sets the number of vCPUs, from 1 (the default) to 32.
    pub fn cpus(mut self, count: u32) -> Self {
        self.machine.cpus = count;
        self
    }

    /// Sets the size of memory, 256 MiB by default. The host backs only what the guest touches.
    pub fn memory_mib(mut self, size: u64) -> Self {
        self.machine.memory_mib = size;
        self
    }

    /// Asks for a PMU. By default the guest has none.
    pub fn pmu(mut self, request: pmu::Request) -> Self {
        self.machine.pmu = request;
        self
    }

    /// Places each vCPU on the next of these host CPUs, starting over when they run out.
    ///
    /// With NMI passthrough all of them must be able to arm. Unpinned vCPUs then share those CPUs
    /// that can, among the ones on which the thread that starts the VM may run.
    pub fn pin(mut self, host_cpus: impl IntoIterator<Item = usize>) -> Self {
        self.machine.pin = host_cpus.into_iter().collect();
        self
    }

    /// Adds a disk. Linux names them `/dev/vda` and onward: the root, then the rest in this order.
    pub fn drive(mut self, drive: Drive) -> Self {
        let place = if drive.root {
            0
        } else {
            self.machine.drives.len()
        };
        self.machine.drives.insert(place, drive);
        self
    }

    /// Adds a network interface. Linux names them `eth0` and onward, in this order.
    pub fn interface(mut self, interface: Interface) -> Self {
        self.machine.interfaces.push(interface);
        self
    }

    /// Joins the guest's vsock to Unix sockets. A program's agent shares the device, and takes the
    /// first call to the host's port 1024.
    pub fn vsock(mut self, vsock: Vsock) -> Self {
        self.machine.vsock = Some(vsock);
        self
    }

    /// Gives the guest an entropy device.
    pub fn entropy(mut self, entropy: Entropy) -> Self {
        self.machine.entropy = Some(entropy);
        self
    }

    /// Gives the guest a balloon.
    pub fn balloon(mut self, balloon: Balloon) -> Self {
        self.machine.balloon = Some(balloon);
        self
    }

    /// Copies one of the host's programs into the guest, which then boots into the agent, ready for
    /// [`Vm::run`](crate::Vm::run) with a command of this name.
    ///
    /// It is a path, a name on `PATH`, or the name of a [`file`](Self::file). Its shared libraries
    /// and its interpreter come with it, each at its path on the host.
    ///
    /// With a root [`Drive`], that disk is the guest's `/`, and all that was copied in is under
    /// `/dev/host`. If the disk has a program of this name, that one runs.
    pub fn program(mut self, name: impl Into<OsString>) -> Self {
        self.contents.programs.push(name.into());
        self.machine.has_agent = true;
        self
    }

    /// Copies a file into the guest's working directory, which has the same path as the caller's.
    /// A program comes with all that it needs to run. This too boots the guest into the agent.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.contents.files.push(path.into());
        self.machine.has_agent = true;
        self
    }

    /// Names the kernel's directory under `/lib/modules`. The agent then loads the drivers that the
    /// machine needs, and ext4 if it has a disk. See [`InstalledKernel`](crate::InstalledKernel).
    pub fn modules(mut self, directory: impl Into<PathBuf>) -> Self {
        self.modules = Some(directory.into());
        self
    }

    /// Keeps track of the pages that change, for [`Vm::snapshot_diff`](crate::Vm::snapshot_diff).
    /// It costs the guest its huge pages, and so some speed.
    pub fn track_dirty_pages(mut self, is_on: bool) -> Self {
        self.machine.tracks_dirty_pages = is_on;
        self
    }

    /// Checks what [`build`](Self::build) can without opening a file.
    pub fn check(&self) -> Result<()> {
        self.machine.check()
    }

    /// Checks the settings and the files that they name. This needs no KVM.
    pub fn build(self) -> Result<Config> {
        self.check()?;
        let mut machine = self.machine;
        machine.chipset = self.cmdline.chipset();
        machine.drives.iter().try_for_each(Drive::check)?;
        let kernel = Kernel::inspect(self.kernel.clone())?;
        let pack = || {
            let modules =
                (self.modules.as_ref()).map(|it| modules::resolve(it, &machine.drivers()));
            self.contents
                .pack(&modules.transpose()?.unwrap_or_default(), &machine)
        };
        let archive = machine.has_agent.then(pack).transpose()?;
        let root = machine.drives.first().filter(|drive| drive.root);
        // The agent mounts the root disk itself.
        let arguments = match &archive {
            Some(archive) => {
                // What an initrd unpacks to is not known.
                let fits = self.initrd.is_none() && fits_in_tmpfs(archive, &kernel, &machine);
                Some(program::kernel_arguments(fits))
            }
            None => root.map(Drive::root_arguments),
        };
        let is_surely_linux = self.cmdline.boot_args.is_none() || machine.has_agent;
        let config = Config {
            cmdline: self
                .cmdline
                .build(&kernel, arguments.as_slice(), machine.device_count())?,
            kernel,
            kernel_path: self.kernel,
            initrd: (self.initrd)
                .map(|path| Input::check(path, "read the initrd"))
                .transpose()?,
            machine,
            archive,
        };
        config.check_memory(is_surely_linux)?;
        Ok(config)
    }
}

impl Config {
    /// Starts describing a machine that boots `kernel`, an ELF file or a bzImage.
    pub fn builder(kernel: impl Into<PathBuf>) -> ConfigBuilder {
        ConfigBuilder {
            kernel: kernel.into(),
            initrd: None,
            cmdline: Cmdline::default(),
            machine: Machine::default(),
            contents: Contents::default(),
            modules: None,
        }
    }

    /// The host's files that the machine is made from: its kernel, initrd and disks, and all that
    /// is copied in.
    pub fn input_paths(&self) -> Vec<&Path> {
        let mut paths = vec![self.kernel_path.as_path()];
        paths.extend(self.initrd.iter().map(|initrd| initrd.path.as_path()));
        paths.extend(self.machine.drives.iter().map(|drive| drive.path.as_path()));
        paths.extend(self.archive.iter().flat_map(Archive::host_paths));
        paths
    }

    /// The size of the user's initrd and of the program's archive, which follows it.
    pub(crate) fn ramdisk_sizes(&self) -> (u64, u64) {
        let initrd = self.initrd.as_ref().map_or(0, |initrd| initrd.size);
        match &self.archive {
            // Linux looks for a further archive only at a multiple of four bytes.
            Some(archive) => (initrd.next_multiple_of(4), archive.size()),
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
        let needed = match must_suit_linux {
            true => memory_for_linux(&self.kernel, &self.machine, 2 * ramdisk),
            false => kernel_end + ramdisk,
        };
        if self.machine.memory() < needed {
            return Err(Error::TooLittleMemory {
                given_mib: self.machine.memory_mib,
                needed_mib: needed.div_ceil(MIB),
            });
        }
        Ok(())
    }
}

fn memory_for_linux(kernel: &Kernel, machine: &Machine, files: u64) -> u64 {
    let working = WORKING_MEMORY + WORKING_MEMORY_PER_CPU * u64::from(machine.cpus);
    let used = files.saturating_add(kernel.end + working);
    // It also spends 64 bytes on describing each page, and holds a little in reserve.
    used.saturating_add(used / 32)
}

/// Linux gives that tmpfs half of the memory that the kernel and the archive itself leave free.
fn fits_in_tmpfs(archive: &Archive, kernel: &Kernel, machine: &Machine) -> bool {
    let files = archive.unpacked_size().saturating_mul(3);
    memory_for_linux(kernel, machine, files) <= machine.memory()
}

fn invalid<T>(message: String) -> Result<T> {
    Err(Error::Config(message))
}
