//! What is kept of one process.

use std::collections::BTreeMap;

use crate::event::Registers;
use crate::linux::{self, Effect, Program, Transfer};
use crate::paging::{AddressSpace, Witnesses};
use crate::report::{Descriptor, Process, Thread};
use crate::threads::{Key, Tally, Threads};

/// What a process takes by itself, in the unit of one thread, kind of call or descriptor.
const OWN_ROWS: usize = 4;
/// The most that one event can add: a process with a thread, a kind of call and two descriptors.
pub const ROWS_FOR_AN_EVENT: usize = OWN_ROWS + 4;

#[derive(Debug)]
pub struct Tracked {
    pub id: u64,
    pub root: u64,
    pub witnesses: Witnesses,
    /// Whether the kernel has a root of its own for it, in the page before.
    pub is_isolated: bool,
    pub switches: u64,
    pub program: Option<Program>,
    /// What its first thread has renamed itself to.
    own_name: Option<String>,
    pub was_in_user_mode: bool,
    /// The thread that has asked for the process's end. Its others run on for a moment.
    ended_by: Option<Key>,
    is_partial: bool,
    user_samples: u64,
    kernel_samples: u64,
    syscall_count: u64,
    syscalls: BTreeMap<u32, u64>,
    descriptors: BTreeMap<u32, Descriptor>,
    threads: Threads,
}

/// An event in its process.
pub struct Sighting<'a> {
    pub space: AddressSpace<'a>,
    pub registers: &'a Registers,
    /// Whether the tables may grow.
    pub has_room: bool,
}

impl Tracked {
    pub fn new(id: u64, root: u64, witnesses: Witnesses) -> Self {
        Self {
            id,
            root,
            witnesses,
            is_isolated: false,
            switches: 0,
            program: None,
            own_name: None,
            was_in_user_mode: false,
            ended_by: None,
            is_partial: false,
            user_samples: 0,
            kernel_samples: 0,
            syscall_count: 0,
            syscalls: BTreeMap::new(),
            descriptors: BTreeMap::new(),
            threads: Threads::default(),
        }
    }

    pub fn rows(&self) -> usize {
        OWN_ROWS + self.threads.len() + self.syscalls.len() + self.descriptors.len()
    }

    pub fn samples(&self) -> u64 {
        self.user_samples + self.kernel_samples
    }

    /// Whether the process can still be in user mode with these registers.
    pub fn can_run(&self, registers: &Registers) -> bool {
        let Some(ended_by) = self.ended_by else {
            return true;
        };
        let key = self.threads.key(registers);
        key != ended_by && self.threads.live.contains_key(&key)
    }

    pub fn is_ending(&self) -> bool {
        self.ended_by.is_some()
    }

    pub fn has_thread(&self, fs_base: u64) -> bool {
        self.threads.live.contains_key(&Key::FsBase(fs_base))
    }

    /// Notes that a thread is, or has just been, in user mode.
    pub fn meet_in_user_mode(&mut self, sighting: &Sighting<'_>) -> Key {
        let key = self.threads.key(sighting.registers);
        let is_new = !self.was_in_user_mode || !self.threads.live.contains_key(&key);
        if is_new && self.program.is_none() && sighting.has_room {
            self.program = linux::program(&sighting.space, sighting.registers.stack_pointer);
        }
        self.was_in_user_mode = true;
        self.meet(sighting)
    }

    pub fn meet(&mut self, sighting: &Sighting<'_>) -> Key {
        let key = self.threads.key(sighting.registers);
        if !self.threads.live.contains_key(&key) && self.may_grow(sighting) {
            self.threads.add(key);
        }
        key
    }

    fn may_grow(&mut self, sighting: &Sighting<'_>) -> bool {
        self.is_partial |= !sighting.has_room;
        sighting.has_room
    }

    pub fn count_sample(&mut self, key: Key, is_user: bool) {
        self.user_samples += u64::from(is_user);
        self.kernel_samples += u64::from(!is_user);
        if let Some(thread) = self.threads.live.get_mut(&key) {
            thread.samples += 1;
        }
    }

    pub fn count_syscall(&mut self, sighting: &Sighting<'_>, key: Key, call: (u32, [u64; 6])) {
        self.syscall_count += 1;
        if let Some(count) = self.syscalls.get_mut(&call.0) {
            *count += 1;
        } else if self.may_grow(sighting) {
            self.syscalls.insert(call.0, 1);
        }
        if let Some(thread) = self.threads.live.get_mut(&key) {
            thread.syscall_count += 1;
            thread.last_syscall = Some(call);
        }
    }

    pub fn apply(&mut self, sighting: &Sighting<'_>, key: Key, effect: Effect) {
        match effect {
            Effect::None | Effect::NewAddressSpace | Effect::NewThread => {}
            Effect::LendAddressSpace => {
                if let Some(thread) = self.threads.live.get_mut(&key) {
                    thread.loans += 1;
                }
            }
            Effect::SetFsBase(0) => {}
            Effect::SetFsBase(fs_base) => self.threads.rename(key, Key::FsBase(fs_base)),
            Effect::SetName(address) => {
                // Only the first thread's stack has the path.
                let stack_pointer = sighting.registers.stack_pointer;
                if linux::program(&sighting.space, stack_pointer).is_some() {
                    self.own_name = linux::thread_name(&sighting.space, address);
                }
            }
            Effect::EndThread => self.threads.end(key),
            Effect::EndProcess => match self.threads.live.get_mut(&key) {
                // It may be the child's call. If not, the page tables will tell.
                Some(thread) if thread.loans > 0 => thread.loans -= 1,
                _ => self.ended_by = Some(key),
            },
            Effect::Read(transfer) => self.count_read(sighting, transfer),
            Effect::Write(transfer) => self.count_write(sighting, transfer),
            Effect::Copy { from, to } => {
                self.count_read(sighting, from);
                self.count_write(sighting, to);
            }
        }
    }

    fn count_read(&mut self, sighting: &Sighting<'_>, transfer: Transfer) {
        if let Some(descriptor) = self.descriptor(sighting, transfer) {
            descriptor.reads += 1;
            add(&mut descriptor.requested_read_bytes, transfer);
        }
    }

    fn count_write(&mut self, sighting: &Sighting<'_>, transfer: Transfer) {
        if let Some(descriptor) = self.descriptor(sighting, transfer) {
            descriptor.writes += 1;
            add(&mut descriptor.requested_write_bytes, transfer);
        }
    }

    fn descriptor(
        &mut self,
        sighting: &Sighting<'_>,
        transfer: Transfer,
    ) -> Option<&mut Descriptor> {
        let fd = transfer.descriptor;
        if !self.descriptors.contains_key(&fd) && !self.may_grow(sighting) {
            return None;
        }
        let descriptor = self.descriptors.entry(fd).or_default();
        descriptor.fd = fd;
        descriptor.unknown_lengths += u64::from(transfer.bytes.is_none());
        Some(descriptor)
    }

    pub fn describe(&self, is_gone: bool, is_linux: bool) -> Process {
        let has_ended = is_gone || self.ended_by.is_some();
        let name_of = |number: u32| match linux::name(number) {
            Some(name) if is_linux => name.to_owned(),
            _ => number.to_string(),
        };
        let describe = |tally: &Tally, has_ended| Thread {
            id: tally.id,
            fs_base: tally.fs_base,
            has_ended,
            samples: tally.samples,
            syscall_count: tally.syscall_count,
            last_syscall: tally.last_syscall.map(|(number, _)| name_of(number)),
            last_arguments: tally.last_syscall.map(|(_, arguments)| arguments),
        };
        let live = self.threads.live.values().map(|it| describe(it, has_ended));
        let ended = self.threads.ended.iter().map(|it| describe(it, true));
        let mut threads = Vec::from_iter(live.chain(ended));
        threads.sort_by_key(|thread| thread.id);

        let program = self.program.as_ref();
        let syscalls = self.syscalls.iter();
        Process {
            id: self.id,
            name: self.own_name.clone().or(program.map(|it| it.name.clone())),
            path: program.map(|it| it.path.clone()),
            root: self.root,
            has_ended,
            is_partial: self.is_partial || self.threads.has_dropped_any(),
            user_samples: self.user_samples,
            kernel_samples: self.kernel_samples,
            kernel_functions: BTreeMap::new(),
            switches: None,
            syscall_count: self.syscall_count,
            syscalls: syscalls.map(|(&it, &count)| (name_of(it), count)).collect(),
            threads,
            descriptors: self.descriptors.values().copied().collect(),
        }
    }
}

fn add(total: &mut u64, transfer: Transfer) {
    *total = total.saturating_add(transfer.bytes.unwrap_or(0));
}
