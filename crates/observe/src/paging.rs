//! A guest's page tables, read from outside.

use crate::event::{Memory, Registers};

pub const PAGE: u64 = 4096;
/// Of an entry or of CR3. It leaves out the PCID, which Linux changes as it likes.
const FRAME: u64 = 0x000f_ffff_ffff_f000;
const PRESENT: u64 = 1;
const LARGE: u64 = 1 << 7;
const ENTRIES: u64 = 512;
const MAX_WITNESSES: usize = 4;

/// A root page table, and what it maps.
#[derive(Clone, Copy)]
pub struct AddressSpace<'a> {
    memory: &'a dyn Memory,
    pub root: u64,
    levels: u32,
}

/// Some entries of a root table, by index and frame. Those for user memory go when their process
/// does, before the table's page is used again.
#[derive(Debug)]
pub struct Witnesses(Vec<(u64, u64)>);

/// The address of the root page table that `cr3` names.
pub fn root_of(cr3: u64) -> u64 {
    cr3 & FRAME
}

fn read_entry(memory: &dyn Memory, table: u64, index: u64) -> Option<u64> {
    memory
        .read_word(table + 8 * index)
        .filter(|entry| entry & PRESENT != 0)
}

/// Fills `bytes` from `address` on, as a vCPU with these registers sees it. Returns false if a page
/// is not in memory at the moment.
pub fn read_virtual(
    memory: &dyn Memory,
    registers: &Registers,
    address: u64,
    bytes: &mut [u8],
) -> bool {
    AddressSpace::new(memory, registers)
        .read(address, bytes)
        .is_some()
}

impl<'a> AddressSpace<'a> {
    pub fn new(memory: &'a dyn Memory, registers: &Registers) -> Self {
        Self {
            memory,
            root: root_of(registers.cr3),
            levels: if registers.has_five_levels { 5 } else { 4 },
        }
    }

    pub fn translate(&self, address: u64) -> Option<u64> {
        let mut table = self.root;
        for level in (0..self.levels).rev() {
            let size = PAGE << (9 * level);
            let entry = read_entry(self.memory, table, address / size % ENTRIES)?;
            table = entry & FRAME;
            if level == 0 || (level <= 2 && entry & LARGE != 0) {
                return Some(table - table % size + address % size);
            }
        }
        None
    }

    /// The highest page at or below `address` that the tables lead to without a step back.
    pub fn last_page_up_to(&self, mut address: u64) -> Option<u64> {
        let mut table = self.root;
        for level in (0..self.levels).rev() {
            let size = PAGE << (9 * level);
            let first = address / size % ENTRIES;
            let present = |index| Some((index, read_entry(self.memory, table, index)?));
            let (index, entry) = (0..=first).rev().find_map(present)?;
            if index < first {
                address = (address - (first - index) * size) | (size - 1);
            }
            if entry & LARGE != 0 {
                break;
            }
            table = entry & FRAME;
        }
        Some(address - address % PAGE)
    }

    /// Gives `None` if a page is not in memory at the moment.
    pub fn read(&self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        while !bytes.is_empty() {
            let rest_of_page = usize::try_from(PAGE - address % PAGE).ok()?;
            let part = bytes.split_off_mut(..rest_of_page.min(bytes.len()))?;
            if !self.memory.read(self.translate(address)?, part) {
                return None;
            }
            address = address.wrapping_add(part.len() as u64);
        }
        Some(())
    }

    pub fn read_words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.read(address, words.as_flattened_mut())?;
        Some(words.map(u64::from_le_bytes))
    }

    /// The first entries come first, because nearly every system has its user memory there.
    pub fn witnesses(&self) -> Witnesses {
        let mut table = [[0; 8]; 512];
        if !self.memory.read(self.root, table.as_flattened_mut()) {
            return Witnesses(Vec::new());
        }
        let entries = (0..ENTRIES).zip(table.map(u64::from_le_bytes));
        let present = entries.filter(|(_, entry)| entry & PRESENT != 0);
        let first = present.map(|(index, entry)| (index, entry & FRAME));
        let mut witnesses = Vec::from_iter(first.take(MAX_WITNESSES));
        // The kernel's half is the same in every table, and outlasts the process.
        let is_user = |&(index, _): &(u64, u64)| index < ENTRIES / 2;
        if witnesses.iter().any(is_user) {
            witnesses.retain(is_user);
        }
        Witnesses(witnesses)
    }
}

impl Witnesses {
    /// A process can unmap all that lies under some entries, but not under all of them.
    pub fn hold_for(&self, memory: &dyn Memory, root: u64) -> bool {
        self.0.iter().any(|&(index, frame)| {
            read_entry(memory, root, index).is_some_and(|entry| entry & FRAME == frame)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
