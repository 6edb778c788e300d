//! A denied event counts zero under passthrough, however the guest goes about it.

use tallyvm_guest_tests::Host;
use tallyvm_guest_tests::pmu::meter::rdpmc;
use tallyvm_guest_tests::pmu::msr::*;
use tallyvm_guest_tests::pmu::workload::known_loop;
use tallyvm_vpmu::{Filter, Mode, Policy, Request};

use crate::guest::{Mailbox, call_kvm, count, rdmsr, wrmsr};
use crate::puppet::Puppet;
use crate::registers::*;
use crate::{Outcome, assert_pass, ensure_eq, on_guest_cpu};

const COUNT_INSTRUCTIONS: u64 = EVENT_INSTRUCTIONS | EVTSEL_OS | EVTSEL_EN;
const FIRST_FIXED: u64 = 1 << 32;

/// Guests that may count branches and not instructions, in each way that KVM can be told so.
fn for_each_guest(scenario: impl Fn(Puppet) -> Outcome) -> Outcome {
    let deny = Filter::Deny(vec!["instructions".parse().unwrap()]);
    let allow = Filter::Allow(vec!["branches".parse().unwrap()]);
    let setups = [
        (Mode::Passthrough, &deny, "counters,globals"),
        (Mode::Passthrough, &allow, "none"),
        (
            Mode::NmiPassthrough(Policy::Always),
            &allow,
            "counters,globals",
        ),
    ];
    setups.into_iter().try_for_each(|(mode, filter, msrs)| {
        let mut request = Request::new(mode);
        (request.filter, request.msrs) = (Some(filter.clone()), Some(msrs.parse().unwrap()));
        scenario(Puppet::new(&request)).map_err(|error| format!("{request:?}: {error}"))
    })
}

/// In the guest: the second general counter and the first fixed one are still at zero.
#[track_caller]
fn check_nothing_counted(mailbox: &Mailbox) {
    mailbox.check(rdmsr(A_PMC0 + 1) | rdpmc(1), 0);
    mailbox.check(rdmsr(FIXED_CTR0) | rdpmc(RDPMC_FIXED), 0);
}

fn select_instructions() {
    wrmsr(EVTSEL0 + 1, COUNT_INSTRUCTIONS);
    wrmsr(FIXED_CTR_CTRL, FIXED_RING_0);
}

/// The CPUID exits are instructions that KVM counts by itself.
fn beside_an_allowed_one() -> Outcome {
    let count_both = |mailbox: &Mailbox| {
        wrmsr(A_PMC0, 0);
        count(0b11 | FIRST_FIXED, 5, 100);
        mailbox.check_count(rdpmc(0), 105);
        check_nothing_counted(mailbox);
    };
    for_each_guest(|mut guest| {
        guest.run(move |mailbox| {
            wrmsr(GLOBAL_CTRL, 0);
            wrmsr(EVTSEL0, COUNT_BRANCHES);
            select_instructions();
            count_both(mailbox);
        })?;
        // Now from selectors that were saved and loaded.
        guest.run(count_both)
    })
}

/// The selector is in the hardware and enabled, and no exit follows the one that changes it.
fn in_place_of_an_allowed_one() -> Outcome {
    for_each_guest(|mut guest| {
        guest.run(|mailbox| {
            wrmsr(EVTSEL0, COUNT_BRANCHES);
            // No ring, so that it stays at zero until it is changed.
            wrmsr(EVTSEL0 + 1, COUNT_BRANCHES & !EVTSEL_OS);
            wrmsr(GLOBAL_CTRL, 0b11 | FIRST_FIXED);
            // The second time, with the values that KVM already has.
            for _ in 0..2 {
                select_instructions();
                known_loop(100);
                check_nothing_counted(mailbox);
            }
        })
    })
}

fn on_its_own_it_neither_overflows_nor_arms() -> Outcome {
    for_each_guest(|mut guest| {
        guest.run(|mailbox| {
            wrmsr(A_PMC0, COUNTER_MASK);
            wrmsr(EVTSEL0, COUNT_INSTRUCTIONS);
            select_instructions();
            wrmsr(GLOBAL_CTRL, 0b11 | FIRST_FIXED);
            call_kvm();
            check_nothing_counted(mailbox);
            mailbox.check(rdpmc(0), COUNTER_MASK);
            mailbox.check(rdmsr(GLOBAL_STATUS), 0);
        })?;
        ensure_eq(guest.counts().pmu_arms, 0, "arms")
    })
}

#[test]
fn a_denied_event_counts_zero() {
    on_guest_cpu(Host::patched(), || {
        assert_pass(&[
            scenario!(beside_an_allowed_one),
            scenario!(in_place_of_an_allowed_one),
            scenario!(on_its_own_it_neither_overflows_nor_arms),
        ]);
    });
}
