//! A guest gets one PMI for each overflow, for as long as it unmasks its LVTPC.

use std::sync::atomic::Ordering::SeqCst;

use tallyvm_guest_tests::pmu::event::{self, BRANCHES, Event, Target};
use tallyvm_guest_tests::pmu::msr::*;

use crate::apic::{self, AS_NMI, LVTPC, MASKED, SOFTWARE_ENABLE, SPURIOUS_VECTOR, X2APIC, XAPIC};
use crate::bare_vm::{BareVm, Options};
use crate::guest::{Mailbox, count, rdmsr, wrmsr};
use crate::{GUEST_CPU, Outcome, beside_the_guest, ensure};

const OVERFLOWS: u64 = 20;
const SAMPLE_BRANCHES: u64 = EVENT_BRANCHES | EVTSEL_OS | EVTSEL_INT | EVTSEL_EN;

/// Overflows counter 0 just before an exit, so that any skid carries the PMI into the host.
fn nmis_from_an_overflow(mailbox: &Mailbox) -> u64 {
    let before = mailbox.nmis.load(SeqCst);
    wrmsr(PMC0, u64::MAX);
    count(1, 2, 1000);
    mailbox.check(rdmsr(GLOBAL_STATUS), 1);
    wrmsr(GLOBAL_STATUS_RESET, 1);
    mailbox.nmis.load(SeqCst) - before
}

extern "C" fn sample(mailbox: &Mailbox) {
    apic::enable(mailbox.argument.load(SeqCst));
    wrmsr(GLOBAL_CTRL, 0);
    wrmsr(EVTSEL0, SAMPLE_BRANCHES);

    while mailbox.rounds.fetch_add(1, SeqCst) < OVERFLOWS || !mailbox.stop.load(SeqCst) {
        apic::write(LVTPC, AS_NMI);
        mailbox.check(nmis_from_an_overflow(mailbox), 1);
        // That PMI has masked the LVTPC.
        mailbox.check(nmis_from_an_overflow(mailbox), 0);

        apic::write(LVTPC, AS_NMI);
        apic::write(LVTPC, AS_NMI | MASKED);
        mailbox.check(nmis_from_an_overflow(mailbox), 0);
    }
}

pub fn pmis_in_xapic_mode() -> Outcome {
    BareVm::start(Options::passthrough(XAPIC), sample).finish()
}

pub fn pmis_in_x2apic_mode() -> Outcome {
    BareVm::start(Options::passthrough(X2APIC), sample).finish()
}

pub fn pmis_while_the_host_opens_events() -> Outcome {
    let mut vm = BareVm::start(Options::passthrough(X2APIC), sample);
    for _ in 0..OVERFLOWS {
        vm.wait_for_a_round();
        let event = Event::open(event::attributes(BRANCHES), Target::Cpu(GUEST_CPU)).unwrap();
        event.count(&mut || vm.wait_for_a_round());
    }
    let counts = vm.counts();
    vm.finish()?;
    ensure(counts.pmu_reclaims >= OVERFLOWS, format!("{counts:?}"))
}

/// Overflows on each instruction in turn, from before an NMI's sending to after its handler.
extern "C" fn sample_around_an_nmi(mailbox: &Mailbox) {
    apic::enable(mailbox.argument.load(SeqCst));
    wrmsr(GLOBAL_CTRL, 0);
    wrmsr(
        EVTSEL0,
        EVENT_INSTRUCTIONS | EVTSEL_OS | EVTSEL_INT | EVTSEL_EN,
    );

    for instructions in 1..=OVERFLOWS {
        let before = mailbox.nmis.load(SeqCst);
        apic::write(LVTPC, AS_NMI);
        wrmsr(PMC0, instructions.wrapping_neg());
        wrmsr(GLOBAL_CTRL, 1);
        apic::send_to_self(AS_NMI);
        count(1, 1, 1000);
        mailbox.check(mailbox.nmis.load(SeqCst) - before, 2);
    }
}

pub fn pmis_beside_other_nmis() -> Outcome {
    BareVm::start(Options::passthrough(X2APIC), sample_around_an_nmi).finish()
}

extern "C" fn write_the_lvtpc(mailbox: &Mailbox) {
    const WRITABLE: u32 = 0x1_17ff;
    let written = |value| {
        apic::write(LVTPC, value);
        u64::from(apic::read(LVTPC))
    };
    apic::enable(mailbox.argument.load(SeqCst));
    wrmsr(GLOBAL_CTRL, 0);
    wrmsr(EVTSEL0, SAMPLE_BRANCHES);
    mailbox.check(written(u32::MAX), WRITABLE.into());
    apic::write(SPURIOUS_VECTOR, 0);
    mailbox.check(written(AS_NMI), (AS_NMI | MASKED).into());
    apic::write(SPURIOUS_VECTOR, SOFTWARE_ENABLE);
    mailbox.check(written(AS_NMI), AS_NMI.into());
    mailbox.check(nmis_from_an_overflow(mailbox), 1);

    while !mailbox.stop.load(SeqCst) {
        apic::write(LVTPC, AS_NMI);
        mailbox.rounds.fetch_add(1, SeqCst);
    }
}

/// KVM's general APIC write ends by rebuilding the VM's APIC map if that is stale, which sleeps.
/// The fast path runs with interrupts off, so the host would log a BUG if it did the same.
pub fn lvtpc_writes_while_the_apic_map_changes() -> Outcome {
    let mut vm = BareVm::start(Options::passthrough(X2APIC), write_the_lvtpc);
    vm.wait_for_a_round();
    let sibling = vm.add_idle_vcpu();
    let apic = sibling.get_lapic().unwrap();
    beside_the_guest(|| {
        // The guest gets a turn only by preempting this thread, often in the middle of a rebuild.
        let mut turns = 0;
        while turns < 4 {
            let rounds = vm.mailbox().rounds.load(SeqCst);
            sibling.set_lapic(&apic).unwrap();
            turns += u32::from(vm.mailbox().rounds.load(SeqCst) != rounds);
        }
    });
    vm.finish()
}
