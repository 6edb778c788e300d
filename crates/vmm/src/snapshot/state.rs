//! All of a machine but its memory and its disks.
//!
//! The names of the fields here, and in all that they hold, are the format. Any change to them
//! needs a new version, a way to read the old one, and a sample in `tests/formats`.

use serde::{Deserialize, Serialize};
use tallyvm_vpmu::Metered;

use super::lineage::Stamp;
use crate::arch::x86::{ChipState, Processor, VcpuState};
use crate::config::Machine;
use crate::devices::DevicesState;

#[derive(Deserialize, Serialize)]
pub struct State {
    pub machine: Machine,
    /// Random bytes that are in the memory file too: those of the last full snapshot, and of this
    /// one.
    pub stamps: [Stamp; 2],
    pub processor: Processor,
    pub vcpus: Vec<VcpuState>,
    pub chips: ChipState,
    pub devices: DevicesState,
    #[serde(default)]
    pub metered: Option<Metered>,
}

impl State {
    /// Whether it has each of the machine's vCPUs, and one device in each of its slots.
    pub fn is_consistent(&self) -> bool {
        let mut slots = Vec::from_iter(self.devices.slots().into_values());
        slots.sort_unstable();
        let expected = (0..).take(self.machine.device_count());
        self.vcpus.len() == self.machine.cpus as usize && slots.into_iter().eq(expected)
    }
}
