//! The observer on made-up page tables. guest-tests has it watch real guests.

mod kallsyms;
mod late;

use std::collections::BTreeMap;
use std::time::Duration;

use syscalls::x86_64::Sysno;

use crate::observer::{MAX_ENDED, MAX_LIVE, MAX_ROWS};
use crate::*;

const STACK_TOP: u64 = 0x7ffd_0000_0000;
const BUFFER: u64 = STACK_TOP - 0x800;
const TLS: u64 = 0x7f00_0000_1000;
const IN_KERNEL: Activity = Activity::Kernel {
    address: 0xffff_ffff_8100_0000,
};

#[derive(Default)]
struct Ram(BTreeMap<u64, [u8; 4096]>);

fn offset(address: u64) -> usize {
    (address % 4096).try_into().unwrap()
}

impl Memory for Ram {
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        let page = self.0.get(&(address & !0xfff));
        let part = page.and_then(|page| page[offset(address)..].get(..bytes.len()));
        part.map(|part| bytes.copy_from_slice(part)).is_some()
    }
}

impl Ram {
    fn write(&mut self, address: u64, bytes: &[u8]) {
        let page = self.0.entry(address & !0xfff).or_insert([0; 4096]);
        page[offset(address)..][..bytes.len()].copy_from_slice(bytes);
    }
}

struct Guest {
    ram: Ram,
    observer: Observer,
}

fn root_in(slot: u64) -> u64 {
    (slot + 1) << 16 | 0x1000
}

impl Guest {
    fn new() -> Self {
        Self {
            ram: Ram::default(),
            observer: Observer::new(Duration::from_millis(10), true),
        }
    }

    /// Maps the top page of a stack, in the same frames for the same `slot`.
    fn start(&mut self, slot: u64, path: &[u8]) -> Registers {
        let root = root_in(slot);
        for level in 0..4 {
            let table = root + 0x1000 * level;
            let index = ((STACK_TOP - 1) >> (39 - 9 * level)) % 512;
            self.ram
                .write(table + 8 * index, &(table + 0x1001).to_le_bytes());
        }
        let top = [&[0], path, &[0; 9]].concat();
        self.ram.write(root + 0x5000 - top.len() as u64, &top);
        Registers {
            cr3: root,
            has_five_levels: false,
            fs_base: TLS,
            stack_pointer: STACK_TOP - 0x900,
        }
    }

    fn kill(&mut self, slot: u64) {
        self.ram.write(root_in(slot), &[0; 4096]);
    }

    fn see(&mut self, registers: Registers, activity: Activity) {
        let registers = Some(registers);
        self.observer.record(
            &self.ram,
            &Event {
                registers,
                activity,
            },
        );
    }

    fn call(&mut self, registers: Registers, call: Sysno, given: &[u64]) {
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        let number = call.id().try_into().unwrap();
        self.see(registers, Activity::Syscall { number, arguments });
    }

    fn report(&mut self) -> Report {
        self.observer.report(&self.ram)
    }

    /// Each process's name, with a cross if it has ended.
    fn list(&mut self) -> String {
        let show = |it: &Process| {
            let mark = if it.has_ended { "†" } else { "" };
            format!("{}{mark}", it.name.as_deref().unwrap_or("?"))
        };
        Vec::from_iter(self.report().processes.iter().map(show)).join(" ")
    }
}

#[test]
fn a_process_keeps_its_calls_whatever_its_pcid() {
    let mut guest = Guest::new();
    let mut cat = guest.start(0, b"/bin/cat");
    for pcid in [1, 2, 0x801] {
        cat.cr3 = root_in(0) | pcid;
        guest.call(cat, Sysno::getpid, &[7]);
    }
    let report = guest.report();
    let [process] = &report.processes[..] else {
        panic!("{report:?}");
    };
    assert_eq!(process.path.as_deref(), Some("/bin/cat"));
    assert_eq!(process.syscalls, [("getpid".into(), 3)].into());
    assert_eq!(process.threads[0].last_arguments, Some([7, 0, 0, 0, 0, 0]));
}

#[test]
fn a_sibling_in_the_same_pages_is_another_process_however_the_first_ended() {
    let mut guest = Guest::new();
    let shell = guest.start(0, b"sh");
    guest.call(shell, Sysno::fork, &[]);
    let child = guest.start(1, b"killed");
    guest.call(child, Sysno::getpid, &[]);
    guest.kill(1);
    guest.call(shell, Sysno::fork, &[]);

    // This one's successor comes from a fork that was already under way.
    guest.start(1, b"exits");
    guest.call(child, Sysno::exit_group, &[]);
    guest.start(1, b"last");
    guest.call(child, Sysno::getpid, &[]);
    assert_eq!(guest.list(), "sh killed† exits† last");
}

#[test]
fn the_exit_of_a_vforked_child_spares_its_parent() {
    let mut guest = Guest::new();
    let make = guest.start(0, b"make");
    for call in [Sysno::vfork, Sysno::execve, Sysno::exit_group, Sysno::wait4] {
        guest.call(make, call, &[]);
    }
    assert_eq!(guest.list(), "make");
    guest.call(make, Sysno::exit_group, &[]);
    assert_eq!(guest.list(), "make†");
}

#[test]
fn threads_are_followed_from_their_start_to_the_end_of_their_process() {
    let mut guest = Guest::new();
    let main = guest.start(0, b"server");
    let with = |fs_base| Registers { fs_base, ..main };
    guest.call(with(0), Sysno::brk, &[]);
    guest.call(with(0), Sysno::arch_prctl, &[0x1002, TLS]);
    guest.call(with(8), Sysno::exit, &[]);
    guest.call(with(8), Sysno::futex, &[]);
    guest.call(main, Sysno::exit_group, &[]);
    guest.call(with(8), Sysno::futex, &[]);
    assert_eq!(guest.list(), "server†");
    let threads = guest.report().processes.remove(0).threads;
    let calls = Vec::from_iter(threads.iter().map(|it| (it.fs_base, it.syscall_count)));
    assert_eq!(calls, [(TLS, 3), (8, 1), (8, 2)]);
}

#[test]
fn io_is_charged_to_its_descriptor() {
    let mut guest = Guest::new();
    let copier = guest.start(0, b"cp");
    let vectors = [0, 10, 0, 20].map(u64::to_le_bytes);
    guest.ram.write(root_in(0) + 0x4800, vectors.as_flattened());
    guest.call(copier, Sysno::read, &[3, 0, 100]);
    guest.call(copier, Sysno::writev, &[4, BUFFER, 2]);
    guest.call(copier, Sysno::writev, &[4, 0x1000, 2]);
    guest.call(copier, Sysno::sendfile, &[4, 3, 0, 5]);
    let descriptors = guest.report().processes.remove(0).descriptors;
    let row = |it: &Descriptor| {
        let bytes = [it.requested_read_bytes, it.requested_write_bytes];
        (it.fd, [it.reads, it.writes], bytes, it.unknown_lengths)
    };
    let expected = [(3, [2, 0], [105, 0], 0), (4, [0, 3], [0, 35], 1)];
    assert_eq!(Vec::from_iter(descriptors.iter().map(row)), expected);
}

#[test]
fn a_sample_in_the_kernel_goes_to_the_thread_that_entered_it() {
    let mut guest = Guest::new();
    let boot = guest.start(5, b"");
    guest.see(boot, IN_KERNEL);
    let user = guest.start(0, b"dd");
    guest.see(user, Activity::User);

    let isolated = Registers {
        cr3: user.cr3 - 0x1000,
        ..user
    };
    // Until it maps the same memory, the page before is only a neighbour's.
    guest.see(isolated, IN_KERNEL);
    guest
        .ram
        .write(isolated.cr3, &guest.ram.0[&user.cr3].clone());
    guest.see(isolated, IN_KERNEL);
    guest.see(user, IN_KERNEL);
    guest.see(Registers { fs_base: 0, ..user }, IN_KERNEL);
    guest.see(user, Activity::Idle);

    assert_eq!(guest.list(), "dd");
    let report = guest.report();
    let dd = &report.processes[0];
    assert_eq!((dd.user_samples, dd.kernel_samples), (1, 2));
    assert_eq!((report.other_samples, report.idle_samples), (3, 1));
}

#[test]
fn another_system_has_address_spaces_stacks_and_numbers() {
    let mut guest = Guest::new();
    for slot in 0..2 {
        let mut task = guest.start(slot, b"");
        task.fs_base = 0;
        for stack_pointer in [0x80_0000, 0x7f_0000, 0x100_0000] {
            task.stack_pointer = stack_pointer;
            guest.see(task, IN_KERNEL);
        }
        guest.call(task, Sysno::exit_group, &[]);
    }
    assert_eq!(guest.list(), "? ?");
    let process = guest.report().processes.remove(0);
    assert_eq!(process.threads.len(), 2);
    assert_eq!(process.syscalls, [("231".into(), 1)].into());
}

#[test]
fn a_name_stays_text() {
    let mut guest = Guest::new();
    let long = [b'x'; 400];
    let paths: [&[u8]; 3] = [b"/\x1b[2J\n\xff", "it's é\u{202e}".as_bytes(), &long];
    for (slot, path) in (0..).zip(paths) {
        let process = guest.start(slot, path);
        guest.see(process, Activity::User);
    }
    let expected = format!(r"\u{{1b}}[2J\n� it's é\u{{202e}} …{}", "x".repeat(247));
    assert_eq!(guest.list(), expected);
}

#[test]
fn only_the_first_thread_renames_its_process() {
    let mut guest = Guest::new();
    let main = guest.start(0, b"/proc/self/exe");
    guest.ram.write(root_in(0) + 0x4800, b"dd\0worker\0");
    guest.call(main, Sysno::prctl, &[15, BUFFER]);
    let worker = Registers {
        fs_base: 8,
        stack_pointer: TLS,
        ..main
    };
    guest.call(worker, Sysno::prctl, &[15, BUFFER + 3]);
    assert_eq!(guest.list(), "dd");
}

#[test]
fn each_cap_holds_and_is_reported() {
    let mut guest = Guest::new();
    for _ in 0..MAX_ENDED + 3 {
        let process = guest.start(0, b"true");
        guest.call(process, Sysno::exit_group, &[]);
    }
    assert_eq!(guest.report().dropped_processes, 2);

    for slot in 0..=MAX_LIVE as u64 {
        let process = guest.start(slot, b"sleep");
        guest.see(process, Activity::User);
    }
    let report = guest.report();
    assert_eq!(report.live_processes().count(), MAX_LIVE);
    assert_eq!(report.dropped_events, 1);

    let process = guest.start(0, b"sleep");
    for fd in 0..MAX_ROWS as u64 {
        guest.call(process, Sysno::read, &[fd]);
    }
    let first = guest.report().processes.remove(0);
    assert!(first.is_partial && first.descriptors.len() < MAX_ROWS);
    assert_eq!(first.syscall_count, MAX_ROWS as u64);
}

#[test]
fn no_registers_or_page_tables_cause_a_panic_or_lose_an_event() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut guest = Guest::new();
    let linux = guest.start(0, b"init");
    guest.see(linux, Activity::User);
    let word = |random: &mut fastrand::Rng| match random.u8(..5) {
        0 => random.u64(..),
        1 => u64::MAX - random.u64(..0x2000),
        2 => STACK_TOP - random.u64(..0x2000),
        3 => random.u64(..450),
        _ => random.u64(..0x18000),
    };
    for page in 0..0x10 {
        for entry in 0..512 {
            let value = word(&mut random).to_le_bytes();
            guest.ram.write(page << 12 | entry << 3, &value);
        }
    }

    const EVENTS: u64 = 20_000;
    for _ in 0..EVENTS {
        let registers = Registers {
            cr3: word(&mut random),
            has_five_levels: random.bool(),
            fs_base: word(&mut random) % 3,
            stack_pointer: word(&mut random),
        };
        let number = random.u64(..450);
        let arguments = [(); 6].map(|()| word(&mut random));
        guest.see(registers, Activity::Syscall { number, arguments });
    }
    let report = guest.report();
    let counted: u64 = report.processes.iter().map(|it| it.syscall_count).sum();
    assert!(counted > EVENTS / 10);
    assert_eq!(counted + report.dropped_events, EVENTS);
}

#[test]
fn samples_alone_find_a_process_that_never_leaves_the_kernel() {
    let mut guest = Guest::new();
    guest.observer = Observer::new(Duration::from_millis(10), false);
    let user = guest.start(0, b"/proc/self/exe");
    let arguments = b"x86_64\0\0\0/bin/dd\0\0HOSTTYPE=x86_64\0A=b";
    guest.ram.write(user.cr3 + 0x4800, arguments);
    let kernel = Registers {
        cr3: user.cr3 - 0x1000,
        stack_pointer: 0xffff_c900_0000_0000,
        ..user
    };
    guest.ram.write(kernel.cr3, &guest.ram.0[&user.cr3].clone());

    guest.see(
        Registers {
            fs_base: 0,
            ..kernel
        },
        IN_KERNEL,
    );
    guest.see(kernel, IN_KERNEL);
    guest.see(kernel, IN_KERNEL);
    guest.see(user, Activity::User);
    assert_eq!(guest.list(), "dd");
    let report = guest.report();
    let dd = &report.processes[0];
    assert_eq!(
        (dd.user_samples, dd.kernel_samples, report.other_samples),
        (1, 2, 1)
    );
}
