//! A guest's memory, as an observer reads it.

use std::ops::Range;
use std::ptr;

use tallyvm_observe::Memory;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::memory::GuestRam;

pub struct Ram {
    memory: GuestRam,
    /// Each region's addresses in the guest, and its start in this process.
    regions: Vec<(Range<u64>, usize)>,
}

impl Ram {
    pub fn new(memory: &GuestRam) -> Self {
        let mapped = memory.iter().filter_map(|region| {
            let start = region.start_addr();
            let host = memory.get_host_address(start).ok()?.expose_provenance();
            Some((start.0..start.0 + region.len(), host))
        });
        Self {
            regions: mapped.collect(),
            memory: memory.clone(),
        }
    }
}

impl Memory for Ram {
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.memory.read_slice(bytes, GuestAddress(address)).is_ok()
    }

    /// It gives `None` for a word that is not aligned. vm-memory's way costs far more.
    fn read_word(&self, address: u64) -> Option<u64> {
        if !address.is_multiple_of(8) {
            return None;
        }
        let (range, host) = self.regions.iter().find(|(it, _)| it.contains(&address))?;
        let offset = usize::try_from(address - range.start).ok()?;
        // SAFETY: `self.memory` keeps the region mapped. That is whole pages, so an aligned word that
        // starts in it lies in it. The guest may write it meanwhile, hence the volatile read.
        Some(unsafe { ptr::with_exposed_provenance::<u64>(host + offset).read_volatile() })
    }
}
