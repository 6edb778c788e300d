//! The table of processes: who is new, and who has gone.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use crate::event::{Activity, Event, Memory, Registers};
use crate::kallsyms::{KernelImage, Symbols};
use crate::linux::{self, Effect};
use crate::paging::{AddressSpace, PAGE, root_of};
use crate::profile::{NO_PROCESS, Profile};
use crate::report::{Process, Report};
use crate::threads::Key;
use crate::tracked::{ROWS_FOR_AN_EVENT, Sighting, Tracked};

/// Each new process has them all checked, so this also bounds the time that an event takes.
pub const MAX_LIVE: usize = 4096;
pub const MAX_ENDED: usize = 4096;
/// For all processes together. A row takes about 100 bytes here, and ten times that as a JSON value.
pub const MAX_ROWS: usize = 1 << 16;
/// How many of the last processes to end are searched for the maker of a late call.
const LATELY_ENDED: usize = 64;

/// Builds a guest's tables from its vCPUs' events.
#[derive(Debug)]
pub struct Observer {
    start: Instant,
    /// By their root tables.
    live: BTreeMap<u64, Tracked>,
    ended: VecDeque<Tracked>,
    rows: usize,
    last_id: u64,
    generation: u64,
    profile: Profile,
    /// The process that each vCPU last switched to. It is `None` if switches are not recorded.
    running: Option<BTreeMap<usize, u64>>,
    /// All but the processes.
    totals: Report,
}

/// The memory of a moment that has passed.
struct Forgotten;

impl Memory for Forgotten {
    fn read(&self, _: u64, _: &mut [u8]) -> bool {
        false
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Observer {
    /// The caller samples each vCPU once in `sample_period`, and gives every system call or none.
    pub fn new(sample_period: Duration, traces_syscalls: bool) -> Self {
        Self {
            start: Instant::now(),
            live: BTreeMap::new(),
            ended: VecDeque::new(),
            rows: 0,
            last_id: 0,
            generation: 0,
            profile: Profile::default(),
            running: None,
            totals: Report {
                traces_syscalls,
                sample_period_ns: nanoseconds(sample_period),
                ..Report::default()
            },
        }
    }

    /// Takes in an event. Its vCPU must not run until this returns, for its memory is read.
    pub fn record(&mut self, memory: &dyn Memory, event: &Event) {
        if let (Activity::Kernel { .. }, Some(registers)) = (event.activity, &event.registers)
            && self.goes_by_address_space(registers)
        {
            self.discover(memory, registers);
        }
        match (event.activity, &event.registers) {
            (Activity::Idle, _) => self.totals.idle_samples += 1,
            (Activity::Syscall { .. }, None) => self.totals.dropped_events += 1,
            (_, None) => self.totals.other_samples += 1,
            (Activity::Kernel { address }, Some(registers)) if self.totals.is_linux => {
                self.sample_linux(memory, registers, address);
            }
            (activity, Some(registers)) => self.charge(memory, registers, activity),
        }
    }

    /// Whether the guest has been found to be Linux.
    pub fn is_linux(&self) -> bool {
        self.totals.is_linux
    }

    /// A number that changes whenever a thread may have come, gone or got other registers.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Whether the calls of this address space can be recorded late, for the rest of this
    /// [generation](Self::generation).
    pub fn can_wait_for(&self, cr3: u64) -> bool {
        let process = self.live.get(&root_of(cr3));
        self.totals.is_linux && process.is_some_and(|it| !it.is_ending())
    }

    /// Takes in a call that was made some time ago, when it [could wait](Self::can_wait_for), and that
    /// is not [urgent](crate::urgent_syscalls). Give all such before any event that came after them.
    pub fn record_late(&mut self, registers: &Registers, number: u64, arguments: [u64; 6]) {
        let has_room = self.make_room();
        let space = AddressSpace::new(&Forgotten, registers);
        // A signal may have ended it since.
        let lately_ended = self.ended.iter_mut().rev().take(LATELY_ENDED);
        let mut lately_ended = lately_ended.filter(|it| it.root == space.root);
        let Some(process) = self
            .live
            .get_mut(&space.root)
            .or_else(|| lately_ended.next())
        else {
            self.totals.dropped_events += 1;
            return;
        };
        let rows_before = process.rows();
        let sighting = Sighting {
            space,
            registers,
            has_room,
        };
        let key = process.meet(&sighting);
        let number = linux::lower_half(number);
        process.count_syscall(&sighting, key, (number, arguments));
        process.apply(&sighting, key, linux::effect(&space, number, &arguments));
        self.rows = self.rows + process.rows() - rows_before;
    }

    /// Says that every switch of address space will be recorded, or counted as dropped.
    pub fn expect_switches(&mut self) {
        self.running.get_or_insert_default();
    }

    /// Takes in that a vCPU has loaded `cr3`. This can be late, as a call can.
    pub fn record_switch(&mut self, vcpu: usize, cr3: u64) {
        let root = root_of(cr3);
        let is_isolated = self
            .live
            .get(&(root | PAGE))
            .is_some_and(|it| it.is_isolated);
        let process = self
            .live
            .get_mut(&if is_isolated { root | PAGE } else { root });
        // Its root may be another's by now.
        let process = process.filter(|it| !it.is_ending());
        let id = process.as_ref().map_or(NO_PROCESS, |it| it.id);
        let last = self.running.get_or_insert_default().insert(vcpu, id);
        if let Some(process) = process.filter(|_| last != Some(id)) {
            process.switches += 1;
        }
    }

    /// Takes in that so many switches were not recorded.
    pub fn count_dropped_switches(&mut self, count: u64) {
        self.totals.dropped_switches = self.totals.dropped_switches.saturating_add(count);
    }

    /// Gives the guest's kernel, once, if it is worth looking for its symbols. That takes too long
    /// to be done while events wait.
    pub fn unread_kernel(&mut self) -> Option<KernelImage> {
        self.is_linux().then(|| self.profile.unread_image())?
    }

    /// Has reports name the functions in which samples fall, earlier samples included.
    pub fn name_kernel(&mut self, symbols: Symbols) {
        self.profile.set_symbols(symbols);
    }

    /// What has been seen so far.
    pub fn report(&mut self, memory: &dyn Memory) -> Report {
        self.bury_the_dead(memory);
        let describe = |process: &Tracked, is_gone| Process {
            kernel_functions: self.profile.functions_of(process.id),
            switches: self.running.as_ref().map(|_| process.switches),
            ..process.describe(is_gone, self.totals.is_linux)
        };
        let live = self.live.values().map(|it| describe(it, false));
        let ended = self.ended.iter().map(|it| describe(it, true));
        let mut processes = Vec::from_iter(live.chain(ended));
        processes.sort_by_key(|process| process.id);
        Report {
            elapsed_ns: nanoseconds(self.start.elapsed()),
            has_kernel_names: self.profile.has_symbols(),
            other_functions: self.profile.functions_of(NO_PROCESS),
            processes,
            ..self.totals.clone()
        }
    }

    /// Without system calls, a thread that is nearly always in the kernel may never be seen outside it.
    fn goes_by_address_space(&self, registers: &Registers) -> bool {
        !self.totals.traces_syscalls && registers.fs_base != 0
    }

    /// Admits the Linux process, if it is one and is new, in whose name the kernel is running.
    fn discover(&mut self, memory: &dyn Memory, registers: &Registers) {
        let mut space = AddressSpace::new(memory, registers);
        if space.witnesses().hold_for(memory, space.root | PAGE) {
            space.root |= PAGE;
        }
        let process = self.live.get(&space.root);
        if process.is_some_and(|it| it.was_in_user_mode && it.witnesses.hold_for(memory, it.root)) {
            return;
        }
        let Some(program) = linux::program_of_any_thread(&space) else {
            return;
        };
        if !mem::replace(&mut self.totals.is_linux, true) {
            self.forget_the_kernels_spaces();
        }
        let has_room = self.make_room();
        self.admit(memory, &space, has_room);
        if let Some(process) = self.live.get_mut(&space.root) {
            process.program = Some(program);
            process.was_in_user_mode = true;
        }
    }

    /// Linux's own threads borrow the last process's address space, but have no FS base.
    fn sample_linux(&mut self, memory: &dyn Memory, registers: &Registers, address: u64) {
        let space = AddressSpace::new(memory, registers);
        let root = space.root;
        // With page-table isolation, the kernel has a root of its own, in the page before the user's.
        let owner = [root, root | PAGE].into_iter().find(|candidate| {
            self.live.get(candidate).is_some_and(|process| {
                (process.has_thread(registers.fs_base) || self.goes_by_address_space(registers))
                    && process.witnesses.hold_for(memory, root)
            })
        });
        let owner = owner.and_then(|owner| self.live.get_mut(&owner));
        let id = owner.as_ref().map_or(NO_PROCESS, |it| it.id);
        self.profile.count(id, &space, address);
        match owner {
            Some(process) => process.count_sample(Key::FsBase(registers.fs_base), false),
            None => self.totals.other_samples += 1,
        }
    }

    fn charge(&mut self, memory: &dyn Memory, registers: &Registers, activity: Activity) {
        let space = AddressSpace::new(memory, registers);
        let is_known = self.live.get(&space.root).is_some_and(|process| {
            process.witnesses.hold_for(memory, space.root) && process.can_run(registers)
        });
        let has_room = self.make_room();
        if !is_known {
            self.admit(memory, &space, has_room);
        }
        let Some(process) = self.live.get_mut(&space.root) else {
            self.totals.dropped_events += 1;
            return;
        };

        let was_linux = self.totals.is_linux;
        let rows_before = process.rows();
        let sighting = Sighting {
            space,
            registers,
            has_room,
        };
        let key = match activity {
            Activity::Kernel { .. } => process.meet(&sighting),
            _ => process.meet_in_user_mode(&sighting),
        };
        self.totals.is_linux |= process.program.is_some();
        let mut effect = Effect::None;
        if let Activity::Syscall { number, arguments } = activity {
            let number = linux::lower_half(number);
            process.count_syscall(&sighting, key, (number, arguments));
            if self.totals.is_linux {
                effect = linux::effect(&space, number, &arguments);
                process.apply(&sighting, key, effect);
            }
        } else {
            process.count_sample(key, activity == Activity::User);
        }
        if let Activity::Kernel { address } = activity {
            self.profile.count(process.id, &space, address);
        }
        self.rows = self.rows + process.rows() - rows_before;

        if self.totals.is_linux && !was_linux {
            self.forget_the_kernels_spaces();
        }
        self.generation += u64::from(effect.changes_threads());
        // Afterwards, a dead process could not be told from a sibling that has got its pages.
        if effect == Effect::NewAddressSpace {
            self.bury_the_dead(memory);
        }
    }

    /// Ends whichever process had this root, and starts one if there is room.
    fn admit(&mut self, memory: &dyn Memory, space: &AddressSpace<'_>, has_room: bool) {
        if let Some(predecessor) = self.live.remove(&space.root) {
            self.bury(predecessor);
        }
        if self.live.len() == MAX_LIVE {
            self.bury_the_dead(memory);
        }
        let witnesses = space.witnesses();
        if has_room && self.live.len() < MAX_LIVE && !witnesses.is_empty() {
            self.last_id += 1;
            let mut process = Tracked::new(self.last_id, space.root, witnesses);
            process.is_isolated =
                space.root & PAGE != 0 && process.witnesses.hold_for(memory, space.root - PAGE);
            self.rows += process.rows();
            self.live.insert(space.root, process);
        }
    }

    /// This also finds those that a signal or `execve` has ended, and spares those that only sleep.
    fn bury_the_dead(&mut self, memory: &dyn Memory) {
        let is_dead = |&root: &u64, it: &mut Tracked| !it.witnesses.hold_for(memory, root);
        for (_, process) in Vec::from_iter(self.live.extract_if(.., is_dead)) {
            self.bury(process);
        }
    }

    fn bury(&mut self, process: Tracked) {
        self.generation += 1;
        self.ended.push_back(process);
        if self.ended.len() > MAX_ENDED {
            self.drop_the_oldest();
        }
    }

    /// Returns whether the next event can add all that it may need to.
    fn make_room(&mut self) -> bool {
        while self.rows + ROWS_FOR_AN_EVENT > MAX_ROWS {
            if self.ended.is_empty() {
                return false;
            }
            self.drop_the_oldest();
        }
        true
    }

    fn drop_the_oldest(&mut self) {
        if let Some(process) = self.ended.pop_front() {
            self.rows -= process.rows();
            self.totals.dropped_processes += 1;
            self.profile.forget(process.id);
        }
    }

    /// Another system may run its programs in ring 0. What Linux runs there is no process.
    fn forget_the_kernels_spaces(&mut self) {
        let mut is_process = |it: &Tracked| {
            if !it.was_in_user_mode {
                self.rows -= it.rows();
                self.totals.other_samples += it.samples();
                self.profile.disown(it.id);
            }
            it.was_in_user_mode
        };
        self.live.retain(|_, it| is_process(it));
        self.ended.retain(is_process);
    }
}
