//! What KVM intercepts or emulates for a guest acts on the state that is in the hardware.

use tallyvm_guest_tests::pmu::meter::rdpmc;
use tallyvm_guest_tests::pmu::msr::*;
use tallyvm_vpmu::MsrGroups;

use crate::Outcome;
use crate::bare_vm::{BareVm, Options};
use crate::guest::{INSTRUCTIONS_PER_EXIT, Mailbox, arm_with, count, rdmsr, wrmsr};
use crate::registers::{FIXED_RING_0, RDPMC_FIXED};

const GENERAL: u64 = 1;
const FIXED: u64 = 1 << 32;

/// What the first general and the first fixed counter make of `exits` CPUID exits.
fn count_exits(mailbox: &Mailbox, exits: u64) -> (u64, u64) {
    wrmsr(A_PMC0, 0);
    wrmsr(FIXED_CTR0, 0);
    count(GENERAL | FIXED, exits, 1);
    let counts = (rdpmc(0), rdpmc(RDPMC_FIXED));
    mailbox.check(counts.0, rdmsr(A_PMC0));
    mailbox.check(counts.1, rdmsr(FIXED_CTR0));
    counts
}

extern "C" fn emulated_instructions(mailbox: &Mailbox) {
    wrmsr(GLOBAL_CTRL, 0);
    // Selectors can be passed through only from here on.
    arm_with(0);
    wrmsr(EVTSEL0, EVENT_INSTRUCTIONS | EVTSEL_OS | EVTSEL_EN);
    wrmsr(FIXED_CTR_CTRL, FIXED_RING_0);

    let few = count_exits(mailbox, 1);
    let many = count_exits(mailbox, 101);
    mailbox.check_count(many.0.wrapping_sub(few.0), 100 * INSTRUCTIONS_PER_EXIT);
    mailbox.check_count(many.1.wrapping_sub(few.1), 100 * INSTRUCTIONS_PER_EXIT);

    // The overflow falls on each instruction of the loop in turn, the emulated one among them.
    for left in 1..=2 * INSTRUCTIONS_PER_EXIT {
        wrmsr(PMC0, left.wrapping_neg());
        mailbox.check(rdmsr(GLOBAL_STATUS), 0);
        count(GENERAL, 3, 1);
        mailbox.check(rdmsr(GLOBAL_STATUS), GENERAL);
        wrmsr(GLOBAL_STATUS_RESET, GENERAL);
    }

    wrmsr(EVTSEL0, 0);
    wrmsr(FIXED_CTR_CTRL, 0);
    let stopped = count_exits(mailbox, 1);
    mailbox.check(stopped.0 | stopped.1, 0);
}

pub fn emulated_instructions_count() -> Outcome {
    BareVm::start(Options::passthrough(0), emulated_instructions).finish()
}

fn emulated_instructions_count_with(msrs: MsrGroups) -> Outcome {
    let options = Options {
        msrs: Some(msrs),
        ..Options::passthrough(0)
    };
    BareVm::start(options, emulated_instructions).finish()
}

pub fn intercepted_registers_are_current() -> Outcome {
    ["counters", "globals", "none"]
        .into_iter()
        .try_for_each(|msrs| emulated_instructions_count_with(msrs.parse().unwrap()))
}

pub fn emulated_instructions_count_by_selectors_that_kvm_never_saw() -> Outcome {
    emulated_instructions_count_with(crate::groups::all())
}
