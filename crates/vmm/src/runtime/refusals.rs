//! What the filter for KVM's emulator has refused in one machine.

use std::sync::Mutex;

use crate::arch::x86::{EmulatorContext, EmulatorRefusal};
use crate::config::EmulatorFilter;
use crate::error::{Error, Result};
use crate::sys::lock;

/// KVM's statistic counts them all.
const MAX_KINDS: usize = 32;

pub struct Refusals {
    filter: EmulatorFilter,
    /// The first of each instruction in each context and mode.
    kinds: Mutex<Vec<EmulatorRefusal>>,
}

impl Refusals {
    pub fn new(filter: EmulatorFilter) -> Self {
        Self {
            filter,
            kinds: Mutex::default(),
        }
    }

    /// Fails if the guest cannot go on. Otherwise KVM gives it a fault, or lets it retry.
    pub fn record(&self, mut refusal: EmulatorRefusal) -> Result<()> {
        // After an invalid opcode, the fault is what the processor itself would have given.
        refusal.has_ended_the_machine = self.filter != EmulatorFilter::Count
            && refusal.is_in_kernel
            && refusal.context != EmulatorContext::InvalidOpcode;
        let is_alike = |it: &EmulatorRefusal| {
            it.instruction == refusal.instruction
                && it.context == refusal.context
                && it.is_in_kernel == refusal.is_in_kernel
        };
        let mut kinds = lock(&self.kinds);
        if kinds.len() < MAX_KINDS && !kinds.iter().any(is_alike) {
            kinds.push(refusal.clone());
        }
        if refusal.has_ended_the_machine {
            return Err(Error::Guest(format!(
                "the filter for KVM's emulator has refused the guest's {refusal}; if the guest \
                 needs that and you trust it, have the filter only count"
            )));
        }
        Ok(())
    }

    pub fn list(&self) -> Vec<EmulatorRefusal> {
        lock(&self.kinds).clone()
    }
}
