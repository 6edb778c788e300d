//! Tells which of Linux's threads has made a system call, without its CR3 and its FS base.
//!
//! Fetching those can be a third of what a call costs. But each thread has its own kernel stack,
//! whose address Linux keeps in a variable of the CPU that runs it.

use std::collections::BTreeMap;

use memchr::memmem;

use crate::event::{Memory, Registers};
use crate::paging::{AddressSpace, PAGE};

/// `mov %gs:OFFSET(%rip), %rsp` and `mov %gs:OFFSET, %rsp`, one of which loads that variable.
const RELATIVE_LOAD: &[u8] = &[0x65, 0x48, 0x8b, 0x25];
const ABSOLUTE_LOAD: &[u8] = &[0x65, 0x48, 0x8b, 0x24, 0x25];
/// It is among the first instructions of the entry for system calls.
const ENTRY_BYTES: usize = 64;
const MAX_KNOWN: usize = 1024;

/// The threads that have made calls on one vCPU.
#[derive(Debug)]
pub struct Callers {
    /// The variable's physical address.
    stack_top: u64,
    /// The [generation](crate::Observer::generation) for which `known` holds.
    generation: u64,
    known: BTreeMap<Caller, Registers>,
}

/// A thread, at a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller {
    kernel_stack: u64,
    /// A program that the kernel starts by itself may get the kernel stack of one that was killed.
    user_stack_mib: u64,
}

impl Callers {
    /// Call this at a system call of a Linux guest. `entry` is RIP, and `kernel_gs_base` the MSR of
    /// that name. Gives `None` if the kernel's entry is not as expected.
    pub fn locate(
        memory: &dyn Memory,
        registers: &Registers,
        entry: u64,
        kernel_gs_base: u64,
    ) -> Option<Self> {
        let mut space = AddressSpace::new(memory, registers);
        let mut code = [0; ENTRY_BYTES];
        space.read(entry, &mut code)?;
        let operand = |opcode: &[u8]| {
            let at = memmem::find(&code, opcode)? + opcode.len();
            let offset = i32::from_le_bytes(*code.get(at..)?.first_chunk()?);
            Some((at as u64 + 4, i64::from(offset).cast_unsigned()))
        };
        let offset = match operand(RELATIVE_LOAD) {
            Some((end, offset)) => entry.wrapping_add(end).wrapping_add(offset),
            None => operand(ABSOLUTE_LOAD)?.1,
        };
        let variable = kernel_gs_base.wrapping_add(offset);
        // With page-table isolation only the kernel's root maps it, from the page before.
        let stack_top = space.translate(variable).or_else(|| {
            space.root &= !PAGE;
            space.translate(variable)
        })?;
        Some(Self {
            stack_top,
            generation: 0,
            known: BTreeMap::new(),
        })
    }

    /// The thread that is making a call now.
    pub fn current(&self, memory: &dyn Memory, stack_pointer: u64) -> Option<Caller> {
        Some(Caller {
            kernel_stack: memory.read_word(self.stack_top)?,
            user_stack_mib: stack_pointer >> 20,
        })
    }

    /// What the caller had at an earlier call in this `generation`. Only the stack pointer may differ.
    pub fn recall(&self, caller: Caller, generation: u64) -> Option<Registers> {
        let registers = self.known.get(&caller);
        registers.filter(|_| generation == self.generation).copied()
    }

    /// `generation` is that from before the call was recorded.
    pub fn remember(&mut self, caller: Caller, generation: u64, registers: Registers) {
        if generation != self.generation || self.known.len() == MAX_KNOWN {
            self.generation = generation;
            self.known.clear();
        }
        self.known.insert(caller, registers);
    }
}
