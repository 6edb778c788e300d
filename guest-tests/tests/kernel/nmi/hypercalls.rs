//! Hypercalls 13 to 15: who may make them, and what they do.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use tallyvm_guest_tests::pmu::event::{self, BRANCHES, Event, Target};
use tallyvm_nmi::hypercall::{START, STOP, UNKNOWN_NMI};
use tallyvm_vpmu::{Mode, Policy};

use super::hooks::Sender;
use super::sampling::*;
use super::{ensure_armed, options, start, with_policy};
use crate::apic::{self, AS_NMI, LVTPC, MASKED};
use crate::bare_vm::{BareVm, Options};
use crate::gates::hypercall_from_ring_3;
use crate::guest::{Mailbox, hypercall};
use crate::{GUEST_CPU, Outcome, ensure};

const REFUSED: i64 = -1;
const NO_SUCH_HYPERCALL: i64 = -1000;

#[track_caller]
fn check_result(mailbox: &Mailbox, seen: i64, expected: i64) {
    mailbox.check(seen.cast_unsigned(), expected.cast_unsigned());
}

/// Makes each hypercall that the test leaves in the argument, from ring 3.
extern "C" fn sample_and_call(mailbox: &Mailbox) {
    sample_with(mailbox, || match mailbox.argument.swap(0, SeqCst) {
        0 => {}
        number => check_result(mailbox, hypercall_from_ring_3(number), 0),
    });
}

/// Each step is a hypercall, or 0 for none, and whether the guest is armed after it.
fn follow(policy: Policy, steps: &[(u64, bool)]) -> Outcome {
    let mut vm = BareVm::start(with_policy(policy, 0), sample_and_call);
    for (step, &(number, armed)) in steps.iter().enumerate() {
        vm.mailbox().argument.store(number, SeqCst);
        ensure_armed(&vm, armed, &format!("after step {step}"))?;
    }
    vm.finish()
}

pub fn on_demand_is_a_plain_switch_for_ring_3() -> Outcome {
    let on = (START, true);
    let off = (STOP, false);
    follow(Policy::OnDemand, &[(0, false), on, on, off, off, on])
}

pub fn the_switch_does_nothing_unless_on_demand() -> Outcome {
    follow(Policy::Always, &[(0, true), (STOP, true), (START, true)])
}

pub fn only_ring_0_reports_unknown_nmis() -> Outcome {
    extern "C" fn routine(mailbox: &Mailbox) {
        prepare_counter();
        check_result(mailbox, hypercall_from_ring_3(UNKNOWN_NMI), REFUSED);
        for number in [START, STOP, UNKNOWN_NMI] {
            check_result(mailbox, hypercall(number), 0);
        }
        spin_armed(mailbox);
    }
    let mut vm = start(routine);
    vm.finish()?;
    ensure(vm.counts().nmi.replays == 0, "a replay without an NMI")
}

pub fn other_vms_have_none_of_them() -> Outcome {
    extern "C" fn routine(mailbox: &Mailbox) {
        for number in [STOP, UNKNOWN_NMI, START] {
            check_result(mailbox, hypercall_from_ring_3(number), REFUSED);
            check_result(mailbox, hypercall(number), NO_SUCH_HYPERCALL);
        }
        spin_armed(mailbox);
    }
    [Mode::Kvm, Mode::Passthrough]
        .into_iter()
        .try_for_each(|mode| {
            let mut vm = BareVm::start(Options { mode, ..options(0) }, routine);
            vm.finish()?;
            let counts = vm.counts().nmi;
            ensure(counts == Default::default(), format!("{counts:?}"))
        })
}

/// Were the hypercall to do the work of an NMI still on its way, that NMI would arrive unexplained.
/// Real NMIs are sent only to a guest that is not armed, so this one masks its LVTPC half the time.
pub fn false_reports_do_not_panic_a_strict_host() -> Outcome {
    const STRICTNESS: &str = "/proc/sys/kernel/unknown_nmi_panic";

    extern "C" fn routine(mailbox: &Mailbox) {
        sample_with(mailbox, || {
            for lvtpc in [AS_NMI | MASKED, AS_NMI] {
                apic::write(LVTPC, lvtpc);
                for _ in 0..10 {
                    mailbox.check(hypercall(UNKNOWN_NMI).cast_unsigned() & !1, 0);
                }
            }
        });
    }
    fs::write(STRICTNESS, "1").unwrap();
    let mut vm = start(routine);
    let sent = vm.wait_for_rounds(1).and(Sender::new().send(1000));
    let outcome = sent.and(vm.finish());
    fs::write(STRICTNESS, "0").unwrap();
    outcome
}

/// The host's perf would take each poll for a PMI of its own.
pub fn reports_poll_nothing_beside_the_hosts_events() -> Outcome {
    extern "C" fn routine(mailbox: &Mailbox) {
        sample_with(mailbox, || {
            let found = hypercall(UNKNOWN_NMI);
            // The test's one NMI is over once it has set the argument.
            if mailbox.argument.load(SeqCst) != 0 {
                check_result(mailbox, found, 0);
            }
        });
    }
    let mut vm = start(routine);
    let mut sender = Sender::new();
    // This makes the hook count the polls of the guest's CPU.
    sender.send(1)?;
    vm.wait_for_rounds(1)?;
    vm.mailbox().argument.store(1, SeqCst);
    let polls_in_some_rounds = || {
        let before = sender.polls();
        vm.wait_for_rounds(10).map(|()| sender.polls() - before)
    };

    let alone = polls_in_some_rounds()?;
    let event = Event::open(event::attributes(BRANCHES), Target::Cpu(GUEST_CPU)).unwrap();
    let mut beside = Ok(0);
    event.count(&mut || beside = polls_in_some_rounds());
    vm.finish()?;
    ensure(
        alone >= 10 && beside == Ok(0),
        format!("{alone} polls alone, and {beside:?} beside an event"),
    )
}
