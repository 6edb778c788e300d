//! Collects a machine's settings.

use std::ffi::OsString;
use std::path::PathBuf;

use tallyvm_bundle::Overlay;
use tallyvm_vpmu as pmu;

use super::{Balloon, Drive, EmulatorFilter, Entropy, Interface, Machine, Share, SpinBoost, Vsock};
use crate::error::{Result, invalid};

/// A machine's settings, before they are checked. [`Config::builder`](crate::Config::builder) makes one.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConfigBuilder {
    pub(crate) kernel: PathBuf,
    pub(crate) spare_initcalls: Vec<&'static str>,
    pub(crate) initrd: Option<PathBuf>,
    pub(crate) boot_args: Option<String>,
    pub(crate) cmdline: String,
    pub(crate) machine: Machine,
    pub(crate) programs: Vec<OsString>,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) modules: Option<PathBuf>,
    pub(crate) working_directory: Option<PathBuf>,
    pub(crate) has_host_fs: bool,
    /// How the programs of a container image start. Its disk is the root drive.
    pub(crate) image: Option<Overlay>,
}

impl ConfigBuilder {
    pub(crate) fn new(kernel: PathBuf) -> Self {
        Self {
            kernel,
            spare_initcalls: Vec::new(),
            initrd: None,
            boot_args: None,
            cmdline: String::new(),
            machine: Machine::default(),
            programs: Vec::new(),
            files: Vec::new(),
            modules: None,
            working_directory: None,
            has_host_fs: false,
            image: None,
        }
    }

    /// Sets the initial RAM disk. A program's files are unpacked over it.
    pub fn initrd(mut self, path: impl Into<PathBuf>) -> Self {
        self.initrd = Some(path.into());
        self
    }

    /// Sets kernel arguments. They follow the built-in ones, and so override them.
    pub fn cmdline(mut self, arguments: impl Into<String>) -> Self {
        self.cmdline = arguments.into();
        self
    }

    /// Replaces the built-in kernel arguments, with the meaning of Firecracker's `boot_args`.
    ///
    /// `pci=off`, the root drive's arguments and the addresses of the virtio devices are added,
    /// ahead of any `--`. Without `reboot=panic_warm` a panic ends the machine as a reboot, or,
    /// without `panic=`, not at all. As the guest need not be Linux, its memory only has to hold
    /// the kernel and the initrd, unless it is to run a program.
    pub fn boot_args(mut self, arguments: impl Into<String>) -> Self {
        self.boot_args = Some(arguments.into());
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

    /// Has KVM do more for a vCPU that spins while the one that it waits for has no host CPU.
    pub fn spin_boost(mut self, boost: SpinBoost) -> Self {
        self.machine.spin_boost = boost;
        self
    }

    /// Limits what KVM emulates for the guest. By default there is no limit.
    pub fn emulator_filter(mut self, filter: EmulatorFilter) -> Self {
        self.machine.emulator_filter = filter;
        self
    }

    /// Places each vCPU on the next of these host CPUs, starting over when they run out.
    ///
    /// With NMI passthrough all of them must be eligible for it. Unpinned vCPUs then share the
    /// eligible CPUs among the ones on which the thread that starts the VM may run. If those are
    /// fewer than the vCPUs, the machine's [plan](crate::Vm::pmu_plan) has a notice.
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

    /// Connects the guest's vsock to Unix sockets. If the guest has the agent, tallyvm takes the
    /// first connection to the host's port 1024 for itself.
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
        self.programs.push(name.into());
        self.machine.has_agent = true;
        self
    }

    /// Copies a file or a whole directory into the guest's working directory, under the last
    /// component of its path. A relative path is also kept as it was given. A program comes with
    /// all that it needs to run. This too boots the guest into the agent.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self.machine.has_agent = true;
        self
    }

    /// Shares one of the host's directories with the guest, which then boots into the agent.
    pub fn share(mut self, share: Share) -> Self {
        self.machine.shares.push(share);
        self.machine.has_agent = true;
        self
    }

    /// Lets the guest run any of the host's programs as they are. Use it only for code that you
    /// would trust with your files.
    ///
    /// The guest's root is then the host's, and all changes to it are lost, except in this process's
    /// working directory (unless that is `/`). Commands get this process's environment, user and
    /// directory. Nothing needs copying in, so [`program`](Self::program) has no effect, and a
    /// [`file`](Self::file) from another directory is refused. It takes two [shares](Share).
    pub fn host_fs(mut self, is_on: bool) -> Self {
        self.has_host_fs = is_on;
        self.machine.has_agent |= is_on;
        self
    }

    /// Sets the guest's working directory, which is made if need be. By default it is the image's,
    /// or has the same path as the caller's. A relative path is from that default.
    pub fn working_directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.working_directory = Some(path.into());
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
        let root_shares = self.machine.shares.iter().filter(|share| share.is_root());
        let root_drives = self.machine.drives.iter().filter(|drive| drive.root);
        let drives = root_drives.count();
        let others = root_shares.count() + usize::from(self.has_host_fs);
        if drives + others > 1 && (others > 0 || self.image.is_some()) {
            return invalid(
                "a guest has one root; choose among a disk, a directory, an image and the host's files"
                    .into(),
            );
        }
        self.machine.check()
    }
}
