//! Turns settings into a machine that can boot: it reads the kernel, and gathers the guest's files.

use std::io::Write;
use std::path::{Path, PathBuf};

use tallyvm_bundle::{self as bundle, Archive, Contents, Input};

use crate::arch::x86::layout::RAMDISK_LIMIT;
use crate::arch::x86::{Cmdline, Kernel};
use crate::config::{ConfigBuilder, Drive, Interface, Machine};
use crate::error::{Context, Error, Result, invalid};
use crate::output::Route;
use crate::sys::{MIB, to_usize};

/// What Linux needs to reach a small program, beyond its image and the initrd.
const WORKING_MEMORY: u64 = 32 * MIB;
const WORKING_MEMORY_PER_CPU: u64 = MIB;

/// A checked description of a machine. Any number of VMs can start from one.
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) kernel: Kernel,
    pub(super) cmdline: String,
    pub(super) machine: Machine,
    initrd: Option<Input>,
    /// The agent, and the programs and files that go with it.
    archive: Option<Archive>,
}

impl ConfigBuilder {
    /// Checks the settings and the files that they name. This needs no KVM.
    pub fn build(mut self) -> Result<Config> {
        self.check()?;
        self.resolve_shares()?;
        self.machine.check()?;
        let cmdline = Cmdline {
            boot_args: self.boot_args.clone(),
            added: self.cmdline.clone(),
            skipped_initcalls: super::initcalls::skipped(&self),
        };
        self.machine.chipset = cmdline.chipset();
        self.machine.drives.iter().try_for_each(Drive::check)?;
        let kernel = Kernel::inspect(self.kernel.clone())?;
        let archive = self.machine.has_agent.then(|| self.pack()).transpose()?;
        let root_arguments = match &archive {
            // The agent mounts the root disk itself.
            Some(archive) => {
                // What an initrd unpacks to is not known.
                let fits = self.initrd.is_none() && fits_in_tmpfs(archive, &kernel, &self.machine);
                let mut arguments = bundle::kernel_arguments(fits);
                if self.has_host_fs {
                    // The program is not root, but the machine is its own.
                    arguments += " sysctl.kernel.perf_event_paranoid=-1";
                }
                Some(arguments)
            }
            None => self.root_drive().map(Drive::root_arguments),
        };
        let device_count = self.machine.device_count();
        let is_surely_linux = self.boot_args.is_none() || self.machine.has_agent;
        let check_initrd = |path| Input::check(path, "read the initrd");
        let config = Config {
            cmdline: cmdline.build(&kernel, root_arguments.as_slice(), device_count)?,
            kernel,
            initrd: self.initrd.map(check_initrd).transpose()?,
            machine: self.machine,
            archive,
        };
        config.check_memory(is_surely_linux)?;
        Ok(config)
    }

    fn root_drive(&self) -> Option<&Drive> {
        self.machine.drives.first().filter(|drive| drive.root)
    }

    /// The modules that Linux may need.
    fn drivers(&self) -> Vec<&'static str> {
        let mut drivers = self.machine.drivers();
        if self.image.is_some() {
            // ext4 is slow to load, and an image has no use for it.
            drivers.retain(|&name| name != "ext4" || self.machine.drives.len() > 1);
            drivers.push("erofs");
        }
        if self.image.is_some() || self.has_host_fs {
            drivers.push("overlay");
        }
        drivers
    }

    fn pack(&self) -> Result<Archive> {
        let modules = match &self.modules {
            Some(directory) => bundle::resolve_modules(directory, &self.drivers())?,
            None => Vec::new(),
        };
        let contents = Contents {
            programs: self.programs.clone(),
            files: self.files.clone(),
            modules,
            root: self.root()?,
            mounts: self.mounts(),
            working_directory: self.working_directory.clone(),
            interfaces: self.machine.interfaces.iter().map(address_of).collect(),
            max_file_size: self.machine.memory(),
        };
        let archive = contents.pack()?;
        log::debug!("packed {} bytes of files for the guest", archive.size());
        Ok(archive)
    }
}

fn address_of(interface: &Interface) -> Option<bundle::Ipv4> {
    let settings = interface.ipv4?;
    Some(bundle::Ipv4 {
        address: settings.address,
        mask: settings.mask(),
        gateway: settings.gateway,
    })
}

impl Config {
    /// Starts describing a machine that boots `kernel`, an ELF file or a bzImage.
    pub fn builder(kernel: impl Into<PathBuf>) -> ConfigBuilder {
        ConfigBuilder::new(kernel.into())
    }

    /// The host's files that the machine is made from: its kernel, initrd and disks, and all that
    /// is copied in.
    pub fn input_paths(&self) -> Vec<&Path> {
        let mut paths = vec![self.kernel.file.path.as_path()];
        paths.extend(self.initrd.iter().map(|initrd| initrd.path.as_path()));
        paths.extend(self.machine.drives.iter().map(|drive| drive.path.as_path()));
        paths.extend(self.archive.iter().flat_map(Archive::host_paths));
        paths
    }

    /// Fails if the guest could make a link in a [share](crate::Share) that redirects an
    /// [`OutputFile`](crate::OutputFile) at `path`. A file directly in the shared directory is safe,
    /// if it is created before the guest runs. The working directory of
    /// [`host_fs`](ConfigBuilder::host_fs) is not checked, since that guest is trusted.
    pub fn check_output_path(&self, path: &Path) -> Result<()> {
        let shares = self.machine.shares.iter();
        for share in shares.filter(|share| !share.read_only && !share.is_trusted) {
            let route = Route::of(path).file_context("write", path)?;
            let is_safe =
                |step: &PathBuf| *step == route.end && step.parent() == Some(&share.directory);
            if !route.steps_inside(&share.directory).all(is_safe) {
                return invalid(format!(
                    "the guest could redirect {} by a link in the share {}; choose a path outside it",
                    path.display(),
                    share.directory.display()
                ));
            }
        }
        Ok(())
    }

    /// The size of the user's initrd and of the program's archive, which follows it.
    fn ramdisk_sizes(&self) -> (u64, u64) {
        let initrd = self.initrd.as_ref().map_or(0, |initrd| initrd.size);
        match &self.archive {
            // Linux looks for a further archive only at a multiple of four bytes.
            Some(archive) => (initrd.next_multiple_of(4), archive.size()),
            None => (initrd, 0),
        }
    }

    pub(super) fn ramdisk_size(&self) -> u64 {
        let (initrd, archive) = self.ramdisk_sizes();
        initrd.saturating_add(archive)
    }

    pub(super) fn write_ramdisk(&self, mut to: &mut dyn Write) -> Result<()> {
        if let Some(initrd) = &self.initrd {
            initrd.copy_to(&mut to)?;
            let padding = vec![0; to_usize(self.ramdisk_sizes().0 - initrd.size)];
            to.write_all(&padding).context("write the guest's initrd")?;
        }
        if let Some(archive) = &self.archive {
            archive.write(to)?;
        }
        Ok(())
    }

    fn check_memory(&self, must_suit_linux: bool) -> Result<()> {
        let ramdisk = self.ramdisk_size();
        let kernel_end = self.kernel.end.next_multiple_of(MIB);
        let room = RAMDISK_LIMIT - kernel_end;
        if ramdisk > room {
            return invalid(format!(
                "the initrd and the files for the guest come to {} MiB; at most {} MiB can be loaded",
                ramdisk.div_ceil(MIB),
                room / MIB
            ));
        }
        // Linux unpacks the whole ramdisk before it frees any of it.
        let needed = if must_suit_linux {
            memory_for_linux(&self.kernel, &self.machine, 2 * ramdisk)
        } else {
            kernel_end + ramdisk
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
