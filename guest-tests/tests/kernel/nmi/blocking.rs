//! A guest's NMI handler blocks NMIs for the guest alone, and does so across exits (thesis 4.4.2).

use std::sync::atomic::Ordering::SeqCst;

use super::hooks::{HOST_PMIS, TAKE_HOST_PMIS};
use super::sampling::*;
use super::{finish_after, start};
use crate::Outcome;
use crate::guest::{Mailbox, call_kvm, call_vmm, hypercall};

/// Several rounds, because any IRET in the host, as after a timer tick, would unblock NMIs by luck.
pub fn the_host_takes_pmis_during_an_exit_from_the_handler() -> Outcome {
    extern "C" fn handler(mailbox: &Mailbox) {
        handle_pmi(mailbox);
        mailbox.check(hypercall(TAKE_HOST_PMIS).cast_unsigned(), HOST_PMIS);
        unmask();
    }
    extern "C" fn routine(mailbox: &Mailbox) {
        prepare(mailbox, handler);
        while mailbox.next_round() {
            take_a_pmi(mailbox);
        }
    }
    finish_after(start(routine), 5)
}

/// After each kind of exit, a second PMI still has to wait for the first one's IRET.
pub fn the_guest_is_blocked_again_on_entry() -> Outcome {
    const EXITS: [fn(); 3] = [unmask, call_kvm, call_vmm];

    extern "C" fn handler(mailbox: &Mailbox) {
        handle_pmi_and_unmask(mailbox);
        if let Some(exit) = mailbox.request.swap(0, SeqCst).checked_sub(1) {
            EXITS[usize::try_from(exit).unwrap()]();
            expect(mailbox, &mailbox.nmis, 0, || overflow_after(1));
        }
    }
    extern "C" fn routine(mailbox: &Mailbox) {
        prepare(mailbox, handler);
        while mailbox.next_round() {
            for exit in 1..=EXITS.len() as u64 {
                mailbox.request.store(exit, SeqCst);
                expect(mailbox, &mailbox.pmis, 2, || overflow_after(1));
            }
        }
    }
    finish_after(start(routine), 5)
}
