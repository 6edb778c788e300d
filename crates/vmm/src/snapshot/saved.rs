//! A snapshot whose files have been opened and checked.

use std::fmt;
use std::fs::TryLockError;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tallyvm_bundle::Input;
use tallyvm_vpmu::Metered;

use super::lineage::Lineage;
use super::state::State;
use super::{format, memory_file, merge};
use crate::config::Machine;
use crate::error::{Error, Result};
use crate::memory::Image;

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
    pub(crate) path: PathBuf,
    pub(crate) state: Arc<State>,
    pub(crate) memory: Arc<Image>,
    pub(crate) lineage: Lineage,
    /// As the clones are to have it.
    machine: Machine,
    pub(crate) advances_clock: bool,
}

impl Snapshot {
    /// The version of the format that this release writes. It reads this and all earlier ones.
    pub const VERSION: u32 = format::VERSION;

    /// Reads and checks the state, and that the memory is the one that goes with it.
    /// This needs no KVM.
    pub fn open(state: impl AsRef<Path>, memory: impl AsRef<Path>) -> Result<Self> {
        let path = state.as_ref();
        let memory_path = memory.as_ref();
        let (_, state) = format::read(path)?;
        let input = Input::check(memory_path, memory_file::READ)?;
        let memory = input.open()?;
        // The lock keeps a later snapshot from changing the file in place.
        if let Err(TryLockError::WouldBlock) = memory.try_lock_shared() {
            return Err(Error::snapshot(
                memory_path,
                "it is being written; try again later",
            ));
        }
        let lineage = memory_file::check(&memory, state.machine.memory(), state.stamps)
            .map_err(|problem| Error::snapshot(memory_path, problem))?;
        Ok(Self {
            path: path.into(),
            machine: state.machine.clone(),
            state: Arc::new(state),
            memory: Arc::new(input.explain(Image::new(memory, &lineage.extents))?),
            lineage,
            advances_clock: false,
        })
    }

    /// What the guest had run by then, if it was [metered](crate::Vm::metered).
    pub fn metered(&self) -> Option<Metered> {
        self.state.metered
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
            return Err(Error::snapshot(&self.path, problem));
        }
        self.advances_clock = true;
        Ok(self)
    }

    fn checked(self) -> Result<Self> {
        self.machine.check().and(Ok(self))
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Snapshot")
            .field("path", &self.path)
            .field("machine", &self.machine)
            .finish_non_exhaustive()
    }
}
