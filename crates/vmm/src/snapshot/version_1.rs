//! Reads version 1 of the state, which has its devices in the order of their slots.

use std::collections::BTreeMap;

use ciborium::Value;
use serde::Deserialize;

use super::lineage::Stamp;
use super::state::State;
use crate::arch::x86::{ChipState, Processor, VcpuState};
use crate::config::Machine;
use crate::devices::DevicesState;
use crate::devices::legacy::LegacyState;
use crate::devices::virtio::{
    CoreState, MmioState, NegotiationState, SavedQueue, Selectors, balloon, block, entropy, net,
    vsock,
};

#[derive(Deserialize)]
pub struct StateV1 {
    machine: Machine,
    stamps: [Stamp; 2],
    processor: Processor,
    vcpus: Vec<VcpuState>,
    chips: ChipState,
    legacy: LegacyState,
    virtio: Vec<Transport>,
    vsock: Option<Value>,
}

#[derive(Deserialize)]
struct Transport {
    registers: Registers,
    config: Vec<u8>,
    config_generation: u32,
    unread_interrupts: u32,
}

#[derive(Deserialize)]
struct Registers {
    written: Written,
    queues: Vec<SavedQueue>,
}

#[derive(Deserialize)]
struct Written {
    status: u32,
    device_features_word: u32,
    driver_features_word: u32,
    driver_features: [u32; 2],
    queue: u32,
}

impl StateV1 {
    /// Gives `None` if it has another number of devices than its machine.
    pub fn upgrade(mut self) -> Option<State> {
        let names = device_names(&self.machine);
        if names.len() != self.virtio.len() {
            return None;
        }
        let mut virtio = BTreeMap::new();
        for (slot, (name, transport)) in (0..).zip(names.into_iter().zip(self.virtio)) {
            let own_state = self.vsock.take_if(|_| name == vsock::NAME);
            virtio.insert(name, transport.upgrade(slot, own_state));
        }
        Some(State {
            machine: self.machine,
            stamps: self.stamps,
            processor: self.processor,
            vcpus: self.vcpus,
            chips: self.chips,
            devices: DevicesState {
                legacy: self.legacy,
                virtio,
            },
            metered: None,
        })
    }
}

/// In the order in which version 1 gave them their slots.
fn device_names(machine: &Machine) -> Vec<String> {
    let mut names = Vec::from_iter(machine.drives.iter().map(|it| block::name(&it.id)));
    names.extend(machine.interfaces.iter().map(|it| net::name(&it.id)));
    for (name, is_present) in [
        (vsock::NAME, machine.vsock.is_some() || machine.has_agent),
        (entropy::NAME, machine.entropy.is_some()),
        (balloon::NAME, machine.balloon.is_some()),
    ] {
        if is_present {
            names.push(name.into());
        }
    }
    names
}

impl Transport {
    fn upgrade(self, slot: u32, own_state: Option<Value>) -> MmioState {
        let Registers { written, queues } = self.registers;
        MmioState {
            slot,
            selectors: Selectors {
                device_features_word: written.device_features_word,
                driver_features_word: written.driver_features_word,
                queue: written.queue,
            },
            unread_interrupts: self.unread_interrupts,
            core: CoreState {
                negotiation: NegotiationState {
                    status: written.status,
                    driver_features: written.driver_features,
                    queues,
                },
                config: self.config,
                config_generation: self.config_generation,
                device: own_state,
            },
        }
    }
}
