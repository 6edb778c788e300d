//! A guest is armed only while that is safe, and loses no PMI as that changes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use kvm_bindings::{KVM_GUESTDBG_ENABLE, kvm_guest_debug};
use tallyvm_guest_tests::pmu::event::{self, BRANCHES, Event, Target};
use tallyvm_guest_tests::pmu::pin_thread;

use super::hooks::{Sender, with_a_veto};
use super::sampling::*;
use super::{ensure_armed, options, preempt_the_guest, start};
use crate::bare_vm::BareVm;
use crate::guest::{Mailbox, call_vmm};
use crate::switches::without;
use crate::{GUEST_CPU, Outcome, TEST_CPU};

const CHANGES: usize = 10;

pub fn not_under_guest_debug() -> Outcome {
    extern "C" fn routine(mailbox: &Mailbox) {
        sample_with(mailbox, call_vmm);
    }
    let debugging = Arc::new(AtomicBool::new(false));
    let wanted = Arc::clone(&debugging);
    let mut vm = BareVm::start_with_vmm(options(0), routine, move |vcpu| {
        let debug = kvm_guest_debug {
            control: KVM_GUESTDBG_ENABLE * u32::from(wanted.load(SeqCst)),
            ..Default::default()
        };
        vcpu.set_guest_debug(&debug).unwrap();
    });
    for debug in [false, true, false] {
        debugging.store(debug, SeqCst);
        ensure_armed(&vm, !debug, &format!("with debugging {debug}"))?;
    }
    vm.finish()
}

/// CPU 0 takes the platform's NMIs, which leave no trace to replay them by.
pub fn not_on_cpu_0() -> Outcome {
    let mut vm = start(sample);
    for cpu in [TEST_CPU, GUEST_CPU].repeat(CHANGES) {
        pin_thread(vm.thread_id(), cpu);
        preempt_the_guest(|| ensure_armed(&vm, cpu != 0, &format!("on CPU {cpu}")))?;
    }
    vm.finish()
}

pub fn on_cpu_0_if_it_takes_no_external_nmis() -> Outcome {
    let mut vm = start(sample);
    pin_thread(vm.thread_id(), 0);
    preempt_the_guest(|| ensure_armed(&vm, true, "on CPU 0"))?;
    vm.finish()
}

pub fn not_while_the_host_has_events_on_the_cpu() -> Outcome {
    let mut vm = start(sample);
    for _ in 0..CHANGES {
        ensure_armed(&vm, true, "without an event")?;
        let event = Event::open(event::attributes(BRANCHES), Target::Cpu(GUEST_CPU)).unwrap();
        let mut outcome = Ok(());
        event.count(&mut || outcome = ensure_armed(&vm, false, "beside an event"));
        outcome?;
    }
    vm.finish()
}

pub fn not_while_a_handler_is_untracked() -> Outcome {
    let mut vm = start(sample);
    ensure_armed(&vm, true, "before the veto")?;
    with_a_veto(|| ensure_armed(&vm, false, "during the veto"))?;
    ensure_armed(&vm, true, "after the veto")?;
    vm.finish()
}

/// The handler's NMIs may come as soon as it is registered, and this guest never exits by itself.
pub fn a_veto_disarms_a_running_guest_at_once() -> Outcome {
    let mut vm = start(spin_armed);
    vm.wait_for_rounds(1)?;
    with_a_veto(|| without("nmi_tracking", || Sender::new().send(20)))?;
    vm.finish()
}
