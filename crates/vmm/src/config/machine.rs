//! What a machine is made of, whatever it boots.

use std::path::PathBuf;

use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use super::{
    Balloon, Chipset, Drive, EmulatorFilter, Entropy, Interface, Share, SpinBoost, Vsock, devices,
};
use crate::error::{Error, Result, invalid};
use crate::sys::MIB;
use tallyvm_vpmu as pmu;

const MAX_CPUS: u8 = 32;
const MAX_MEMORY_MIB: u64 = 4 << 20;

/// The settings of a [`Vm`](crate::Vm) or of a [`Snapshot`](crate::Snapshot). Each was set by the
/// method of [`ConfigBuilder`](crate::ConfigBuilder) that is named like it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Machine {
    /// The number of vCPUs.
    pub cpus: u32,
    /// Whether each pair of them is the threads of a core.
    pub has_smt: bool,
    /// The size of memory.
    pub memory_mib: u64,
    /// The PMU that was asked for.
    pub pmu: pmu::Request,
    /// The mitigations for vCPUs that spin.
    #[serde(default)]
    pub spin_boost: SpinBoost,
    /// The filter for KVM's instruction emulator.
    #[serde(default)]
    pub emulator_filter: EmulatorFilter,
    /// Whether there is a keyboard.
    pub has_keyboard: bool,
    /// Whether the guest's init is the agent, which runs commands.
    pub has_agent: bool,
    /// The disks. The root comes first.
    pub drives: Vec<Drive>,
    /// The network interfaces.
    pub interfaces: Vec<Interface>,
    /// The guest's sockets on the host.
    pub vsock: Option<Vsock>,
    /// The entropy device.
    pub entropy: Option<Entropy>,
    /// The balloon.
    pub balloon: Option<Balloon>,
    /// The shared directories. A machine that has any takes no snapshots.
    #[serde(skip)]
    pub shares: Vec<Share>,
    /// The program that serves them.
    #[serde(skip)]
    pub(crate) virtiofsd: PathBuf,
    /// The vCPUs' host CPUs. A snapshot does not keep them.
    #[serde(skip)]
    pub pin: Vec<usize>,
    /// Whether it can take diff snapshots. A snapshot does not keep this.
    #[serde(skip)]
    pub tracks_dirty_pages: bool,
    /// It follows from the kernel's arguments.
    #[serde(default)]
    pub(crate) chipset: Chipset,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            cpus: 1,
            has_smt: false,
            memory_mib: 256,
            pmu: pmu::Request::default(),
            spin_boost: SpinBoost::default(),
            emulator_filter: EmulatorFilter::default(),
            has_keyboard: false,
            has_agent: false,
            drives: Vec::new(),
            interfaces: Vec::new(),
            vsock: None,
            entropy: None,
            balloon: None,
            shares: Vec::new(),
            virtiofsd: PathBuf::new(),
            pin: Vec::new(),
            tracks_dirty_pages: false,
            chipset: Chipset::default(),
        }
    }
}

impl Machine {
    /// It opens no file.
    pub(crate) fn check(&self) -> Result<()> {
        let cpus = self.cpus;
        if !(1..=MAX_CPUS.into()).contains(&cpus) {
            return invalid(format!("a guest has 1 to {MAX_CPUS} vCPUs, not {cpus}"));
        }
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
        devices::check_drives(&self.drives, self.has_agent)?;
        devices::check_interfaces(&self.interfaces, self.has_agent)?;
        self.vsock.iter().try_for_each(Vsock::check)?;
        self.balloon
            .iter()
            .try_for_each(|balloon| balloon.check(self.memory_mib))?;
        Ok(self.pmu.check().map_err(pmu::Error::from)?)
    }

    pub(crate) fn cpu_count(&self) -> u8 {
        self.cpus.try_into().unwrap_or(MAX_CPUS)
    }

    /// In bytes.
    pub(crate) fn memory(&self) -> u64 {
        self.memory_mib * MIB
    }

    pub(crate) fn device_count(&self) -> usize {
        self.drives.len()
            + self.interfaces.len()
            + self.shares.len()
            + usize::from(self.vsock.is_some() || self.has_agent)
            + usize::from(self.entropy.is_some())
            + usize::from(self.balloon.is_some())
    }

    /// The modules that Linux may need for it.
    pub(crate) fn drivers(&self) -> Vec<&'static str> {
        let lists: [(bool, &[_]); _] = [
            (true, &["virtio_mmio", "vmw_vsock_virtio_transport"]),
            // Older ext4 asks for its checksum by name, and so does not list it.
            (
                !self.drives.is_empty(),
                &["virtio_blk", "crc32c_generic", "ext4"],
            ),
            (!self.interfaces.is_empty(), &["virtio_net"]),
            (!self.shares.is_empty(), &["virtiofs"]),
            (self.entropy.is_some(), &["virtio_rng"]),
            (self.balloon.is_some(), &["virtio_balloon"]),
        ];
        let needed = lists.into_iter().filter(|(is_needed, _)| *is_needed);
        needed.flat_map(|(_, names)| names).copied().collect()
    }

    pub(crate) fn drive(&mut self, id: &str) -> Result<&mut Drive> {
        find(&mut self.drives, "drive", id, |drive| &drive.id)
    }

    pub(crate) fn interface(&mut self, id: &str) -> Result<&mut Interface> {
        find(&mut self.interfaces, "network interface", id, |it| &it.id)
    }
}

fn find<'a, T>(
    devices: &'a mut [T],
    kind: &str,
    id: &str,
    id_of: fn(&T) -> &String,
) -> Result<&'a mut T> {
    let ids = Vec::from_iter(devices.iter().map(id_of));
    match ids.iter().position(|other| *other == id) {
        Some(index) => Ok(&mut devices[index]),
        None => Err(Error::no_device(kind, id, &ids)),
    }
}
