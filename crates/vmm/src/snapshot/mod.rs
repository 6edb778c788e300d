//! A machine in two files, and its clones.

mod camera;
mod format;
mod lineage;
mod memory_file;
mod merge;
mod target;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt;
use std::fs::TryLockError;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvm_bindings::CpuId;
use kvm_ioctls::{VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress};

pub use camera::Camera;
#[cfg(feature = "fuzzing")]
pub use format::exercise;

use crate::devices::{Bus, LegacyState};
use crate::error::{Context, Error, Result};
use crate::input::Input;
use crate::vm::SmallDevices;
use crate::x86::memory::{GuestMemoryMmap, Image};
use crate::x86::{self, Processor, layout};
use crate::{Machine, pmu, random};
use format::State;
use lineage::Lineage;

/// A saved machine, from which [`Vm::restore`](crate::Vm::restore) makes any number of clones.
///
/// Clones share the pages of the memory file until they write to them, and read only those that
/// they touch. That file must not change while a clone lives; replacing it is safe.
/// Disks are not in a snapshot: give each clone its own copy of one that it can write.
///
/// ```no_run
/// # use tallyvm::{Command, Snapshot, Vm};
/// # fn example(vm: &Vm) -> tallyvm::Result<()> {
/// vm.wait_ready()?;
/// vm.snapshot("warm.state", "warm.memory")?;
///
/// let snapshot = Snapshot::open("warm.state", "warm.memory")?;
/// let output = Vm::restore(&snapshot).start()?.run(&Command::new("function"))?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Snapshot {
    path: PathBuf,
    state: Arc<State>,
    pub(crate) memory: Arc<Image>,
    lineage: Lineage,
    /// As the clones are to have it.
    machine: Machine,
    advances_clock: bool,
}

impl Snapshot {
    /// The version of the format that this release writes. It reads this and all earlier ones.
    pub const VERSION: u32 = format::VERSION;

    /// Reads and checks the state, and that the memory is the one that goes with it.
    /// This needs no KVM.
    pub fn open(state: impl AsRef<Path>, memory: impl AsRef<Path>) -> Result<Self> {
        let (path, memory_path) = (state.as_ref(), memory.as_ref());
        let (_, state) = format::read(path)?;
        let input = Input::check(memory_path, memory_file::READ)?;
        let memory = input.open()?;
        // The lock keeps a later snapshot from changing the file in place.
        if let Err(TryLockError::WouldBlock) = memory.try_lock_shared() {
            return Err(refuse(memory_path, "it is being written; try again later"));
        }
        let lineage = memory_file::check(&memory, state.machine.memory(), state.stamps)
            .map_err(|problem| refuse(memory_path, problem))?;
        Ok(Self {
            path: path.into(),
            machine: state.machine.clone(),
            state: Arc::new(state),
            memory: Arc::new(input.explain(Image::new(memory))?),
            lineage,
            advances_clock: false,
        })
    }

    /// The version of the format that a state file has, if this release can read it.
    pub fn version_of(state: impl AsRef<Path>) -> Result<u32> {
        Ok(format::read(state.as_ref())?.0)
    }

    /// Writes the memory of a [diff](crate::Vm::snapshot_diff) over that of the snapshot before it,
    /// as `merged`, which may be either's path. It is refused if the diff does not follow `base`, or
    /// if a copy has filled its holes or made new ones.
    pub fn merge(
        base: impl AsRef<Path>,
        diff: impl AsRef<Path>,
        merged: impl AsRef<Path>,
    ) -> Result<()> {
        merge::merge(base.as_ref(), diff.as_ref(), merged.as_ref())
    }

    /// The machine that a clone will be.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Has clones use this file for a drive. It must hold what the drive did when it was saved.
    pub fn drive_path(mut self, id: &str, path: impl Into<PathBuf>) -> Result<Self> {
        self.machine.drive(id)?.path = path.into();
        Ok(self)
    }

    /// Has clones use this tap for an interface. Only one machine at a time can have a tap.
    pub fn tap(mut self, id: &str, tap: impl Into<String>) -> Result<Self> {
        self.machine.interface(id)?.tap = tap.into();
        self.checked()
    }

    /// Has clones listen for vsock calls here. Only one machine at a time can have a path.
    pub fn vsock_path(mut self, path: impl Into<PathBuf>) -> Result<Self> {
        let absent = || Error::Config("the snapshot has no vsock socket to move".into());
        self.machine.vsock.as_mut().ok_or_else(absent)?.uds_path = path.into();
        self.checked()
    }

    /// As [`ConfigBuilder::pin`](crate::ConfigBuilder::pin). By default clones are not pinned.
    pub fn pin(mut self, host_cpus: impl IntoIterator<Item = usize>) -> Result<Self> {
        self.machine.pin = host_cpus.into_iter().collect();
        self.checked()
    }

    /// As [`ConfigBuilder::track_dirty_pages`](crate::ConfigBuilder::track_dirty_pages). By default
    /// clones do not.
    #[must_use]
    pub fn track_dirty_pages(mut self, is_on: bool) -> Self {
        self.machine.tracks_dirty_pages = is_on;
        self
    }

    /// Moves a clone's kvmclock on by the time since the snapshot. By default its clocks go on from
    /// where they were, and only a guest with the agent has its time of day set.
    pub fn advance_clock(mut self) -> Result<Self> {
        if !self.state.chips.knows_time_of_day() {
            let problem =
                "its clock cannot be advanced, as its host's clock source was not the TSC";
            return Err(refuse(&self.path, problem));
        }
        self.advances_clock = true;
        Ok(self)
    }

    fn checked(self) -> Result<Self> {
        self.machine.check().and(Ok(self))
    }
}

/// The steps of making a clone, in their order.
impl Snapshot {
    pub(crate) fn restore_vcpus(
        &self,
        vm: &VmFd,
        plan: &pmu::Plan,
        offered: &CpuId,
    ) -> Result<(Processor, Vec<VcpuFd>)> {
        let unfit = |problem| refuse(&self.path, format!("{problem}; use a host like its own"));
        let processor = &self.state.processor;
        processor.check(offered).map_err(unfit)?;
        let vcpus = x86::create_vcpus(vm, plan, &processor.cpuid()?, &self.machine)?;
        let processor = processor.in_vm(vm);
        for (vcpu, state) in vcpus.iter().zip(&self.state.vcpus) {
            processor.restore_tsc_rate(vcpu).map_err(unfit)?;
            (state.restore(vcpu, &processor)).map_err(|error| unfit(error.to_string()))?;
        }
        self.state.chips.restore(vm, self.advances_clock)?;
        Ok((processor, vcpus))
    }

    pub(crate) fn legacy(&self) -> &LegacyState {
        &self.state.legacy
    }

    pub(crate) fn restore_devices(
        &self,
        vm: &VmFd,
        memory: &GuestMemoryMmap,
        bus: &Bus,
        small_devices: &SmallDevices,
    ) -> Result<()> {
        for (device, state) in bus.virtio.iter().zip(&self.state.virtio) {
            let unfit = |_| refuse(&self.path, "a device cannot take its state; take a new one");
            device.restore(state).map_err(unfit)?;
        }
        if let (Some(vsock), Some(state)) = (&small_devices.vsock, &self.state.vsock) {
            vsock.update(|vsock| vsock.restore(state));
        }
        write_id(memory, layout::GENERATION_ID, &random::bytes()?)?;
        ([true, false].into_iter())
            .try_for_each(|level| vm.set_irq_line(layout::GENERATION_IRQ, level))
            .context("tell the guest that it is a clone")
    }

    pub(crate) fn pmu_registers(&self, vcpu: u8) -> Option<pmu::Registers> {
        Some(self.state.vcpus.get(usize::from(vcpu))?.pmu.clone())
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Snapshot"))
            .field("path", &self.path)
            .field("machine", &self.machine)
            .finish_non_exhaustive()
    }
}

fn write_id(memory: &GuestMemoryMmap, address: u64, id: &[u8; 16]) -> Result<()> {
    let written = memory.write_slice(id, GuestAddress(address));
    (written.map_err(std::io::Error::other)).context("write to the guest's memory")
}

fn refuse(path: &Path, problem: impl Into<String>) -> Error {
    Error::Snapshot {
        path: path.into(),
        problem: problem.into(),
    }
}
