//! The thesis' experiment (4.4.2) with a real NMI of the host's: the one that asks for a backtrace.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use tallyvm_nmi::hypercall::UNKNOWN_NMI;

use super::sampling::*;
use super::start;
use crate::bare_vm::BareVm;
use crate::guest::{Mailbox, hypercall};
use crate::kernel_log::KernelLog;
use crate::switches::without;
use crate::{GUEST_CPU, Outcome, ensure};

/// A thousandth of the true loops per jiffy. The host then waits for a lost backtrace for 10 ms,
/// and not for ten seconds that would take half an hour to simulate.
pub const IMPATIENT: &str = "lpj=35000";

const BACKTRACES: u64 = 3;

fn ask_for_backtraces(vm: &mut BareVm) -> Outcome {
    for _ in 0..BACKTRACES {
        vm.wait_for_rounds(1)?;
        let log = KernelLog::from_now();
        fs::write("/proc/sysrq-trigger", "l").unwrap();
        let answer = log.find(&[&format!("NMI backtrace for cpu {GUEST_CPU}")]);
        ensure(answer.is_some(), "the guest's CPU gave no backtrace")?;
    }
    vm.finish()?;
    ensure(vm.counts().nmi.replays > 0, "no NMI met an armed guest")
}

pub fn of_an_uncooperative_guest() -> Outcome {
    ask_for_backtraces(&mut start(spin_armed))
}

extern "C" fn cooperate(mailbox: &Mailbox) {
    extern "C" fn handler(mailbox: &Mailbox) {
        if claim(mailbox) {
            unmask();
        } else {
            mailbox.check(hypercall(UNKNOWN_NMI).cast_unsigned(), 1);
        }
    }
    prepare(mailbox, handler);
    take_a_pmi(mailbox);
    spin(mailbox);
}

/// Without tracking the guest does swallow the NMI, so that only its hypercall can save it.
pub fn of_a_cooperative_guest() -> Outcome {
    let mut vm = start(cooperate);
    without("nmi_tracking", || ask_for_backtraces(&mut vm))?;
    let swallowed = vm.mailbox().nmis.load(SeqCst) - vm.mailbox().pmis.load(SeqCst);
    let replays = vm.counts().nmi.replays;
    ensure(
        swallowed == replays,
        format!("{swallowed} swallowed, {replays} replayed"),
    )
}
