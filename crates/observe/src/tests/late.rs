//! Calls and switches that a ring has held back.

use super::*;
use crate::linux::{Effect, effect};
use crate::paging::AddressSpace;

fn write_late(guest: &mut Guest, registers: Registers) {
    let number = Sysno::write.id().try_into().unwrap();
    guest
        .observer
        .record_late(&registers, number, [1, BUFFER, 10, 0, 0, 0]);
}

#[test]
fn a_late_call_counts_even_if_its_process_has_been_killed_since() {
    let mut guest = Guest::new();
    let victim = guest.start(0, b"victim");
    assert!(!guest.observer.can_wait_for(victim.cr3));
    guest.call(victim, Sysno::getpid, &[]);
    assert!(guest.observer.can_wait_for(victim.cr3));
    let generation = guest.observer.generation();

    guest.kill(0);
    write_late(&mut guest, victim);
    assert_eq!(guest.list(), "victim†");
    assert_ne!(guest.observer.generation(), generation);
    write_late(&mut guest, victim);
    let report = guest.report();
    assert_eq!(report.processes[0].descriptors[0].requested_write_bytes, 20);
    assert!(!report.is_partial());

    write_late(
        &mut guest,
        Registers {
            cr3: root_in(7),
            ..victim
        },
    );
    assert_eq!(guest.report().dropped_events, 1);
}

#[test]
fn every_call_that_reads_memory_or_changes_the_threads_is_urgent() {
    let mut guest = Guest::new();
    let registers = guest.start(0, b"init");
    let empty = Ram::default();
    let [now, later] = [&guest.ram, &empty].map(|ram| AddressSpace::new(ram, &registers));
    let matters = |&number: &u32| {
        [BUFFER, 0x1002, 15].into_iter().any(|first| {
            let arguments = [first, BUFFER, 1, 0, 0, 0];
            let seen = effect(&now, number, &arguments);
            let needs_memory = seen != effect(&later, number, &arguments);
            // A message's own vectors are at address 0, where they cannot be read.
            let has_no_length =
                matches!(seen, Effect::Read(it) | Effect::Write(it) if it.bytes.is_none());
            needs_memory
                || has_no_length
                || seen.changes_threads()
                || matches!(seen, Effect::SetName(_))
        })
    };
    let mut urgent = Vec::from_iter(urgent_syscalls());
    urgent.sort_unstable();
    assert_eq!(Vec::from_iter((0..1024).filter(matters)), urgent);
}

#[test]
fn a_switch_counts_once_and_not_for_a_neighbour() {
    let mut guest = Guest::new();
    let [isolated, plain] = [0, 1].map(|slot| guest.start(slot, b"sh"));
    let kernels = isolated.cr3 - 0x1000;
    guest
        .ram
        .write(kernels, &guest.ram.0[&isolated.cr3].clone());
    guest.see(isolated, Activity::User);
    guest.see(plain, Activity::User);
    assert_eq!(guest.report().processes[0].switches, None);

    for cr3 in [
        kernels,
        isolated.cr3,
        plain.cr3 - 0x1000,
        kernels | 3,
        plain.cr3,
    ] {
        guest.observer.record_switch(0, cr3);
    }
    let switches = Vec::from_iter(guest.report().processes.iter().map(|it| it.switches));
    assert_eq!(switches, [Some(2), Some(1)]);
    guest.observer.count_dropped_switches(1);
    assert!(guest.report().is_partial());
}
