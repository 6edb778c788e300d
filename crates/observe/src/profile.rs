//! Where in the kernel the samples have found each process.

use std::collections::BTreeMap;
use std::mem;

use crate::kallsyms::{KERNEL_MAP, KernelImage, Symbols};
use crate::linux::printable;
use crate::paging::AddressSpace;

/// Past this, samples still count for their process, but in no function.
const MAX_PLACES: usize = 1 << 16;
/// It stands for all code outside the kernel's image, which is mostly that of modules.
const ELSEWHERE: u64 = 0;
/// The owner of the samples that belong to no process.
pub const NO_PROCESS: u64 = 0;

#[derive(Debug, Default)]
pub struct Profile {
    /// By process and address. Once there are symbols, a function's addresses count as one.
    samples: BTreeMap<(u64, u64), u64>,
    /// The lowest place that has been sampled, since modules lie above the image.
    image: Option<KernelImage>,
    has_offered_image: bool,
    symbols: Option<Symbols>,
}

impl Profile {
    pub fn count(&mut self, process: u64, space: &AddressSpace<'_>, address: u64) {
        if address < KERNEL_MAP {
            return;
        }
        let is_lowest = self.image.is_none_or(|image| address < image.address);
        if is_lowest && let Some(physical) = space.translate(address) {
            self.image = Some(KernelImage { address, physical });
            self.has_offered_image = false;
        }
        self.add(process, address, 1);
    }

    fn add(&mut self, process: u64, address: u64, count: u64) {
        let place = match &self.symbols {
            Some(symbols) => symbols.start_of(address).unwrap_or(ELSEWHERE),
            None => address,
        };
        if self.samples.len() < MAX_PLACES || self.samples.contains_key(&(process, place)) {
            *self.samples.entry((process, place)).or_default() += count;
        }
    }

    /// Returns the counts by place.
    pub fn forget(&mut self, process: u64) -> Vec<(u64, u64)> {
        let own = (process, 0)..=(process, u64::MAX);
        let samples = self.samples.extract_if(own, |_, _| true);
        samples.map(|((_, place), count)| (place, count)).collect()
    }

    /// What was taken for a process has turned out to be the kernel.
    pub fn disown(&mut self, process: u64) {
        for (place, count) in self.forget(process) {
            self.add(NO_PROCESS, place, count);
        }
    }

    pub fn unread_image(&mut self) -> Option<KernelImage> {
        let is_new = !mem::replace(&mut self.has_offered_image, true);
        self.image.filter(|_| is_new && self.symbols.is_none())
    }

    pub fn set_symbols(&mut self, symbols: Symbols) {
        self.symbols = Some(symbols);
        for ((process, address), count) in mem::take(&mut self.samples) {
            self.add(process, address, count);
        }
    }

    pub fn has_symbols(&self) -> bool {
        self.symbols.is_some()
    }

    pub fn functions_of(&self, process: u64) -> BTreeMap<String, u64> {
        let mut functions = BTreeMap::new();
        let Some(symbols) = &self.symbols else {
            return functions;
        };
        for (&(_, place), count) in self.samples.range((process, 0)..=(process, u64::MAX)) {
            let name = symbols.name_of(place);
            let name = name.map_or("[modules]".into(), |it| printable(&it));
            *functions.entry(name).or_default() += count;
        }
        functions
    }
}
