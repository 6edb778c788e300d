//! The LVTPC's mask goes with the vCPU: the guest keeps it, and the host never inherits it.

use std::thread;
use std::time::Duration;

use tallyvm_guest_tests::pmu::event::Event;
use tallyvm_guest_tests::pmu::msr::GLOBAL_STATUS_RESET;
use tallyvm_guest_tests::pmu::workload::known_loop;
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use super::sampling::*;
use super::{options, preempt_the_guest, start};
use crate::apic::{self, AS_NMI, LVTPC, MASKED};
use crate::bare_vm::BareVm;
use crate::guest::{Mailbox, call_kvm, call_vmm, wrmsr};
use crate::{Outcome, ensure};

/// KVM does not see the PMI that sets this mask.
pub fn a_direct_pmis_mask_survives_exits_and_preemption() -> Outcome {
    extern "C" fn routine(mailbox: &Mailbox) {
        prepare(mailbox, handle_pmi);
        while mailbox.next_round() {
            for exit in [call_vmm, call_kvm] {
                take_a_pmi(mailbox);
                exit();
                expect(mailbox, &mailbox.nmis, 0, || overflow_after(1));
                wrmsr(GLOBAL_STATUS_RESET, 1);
                mailbox.check(apic::read(LVTPC).into(), (AS_NMI | MASKED).into());
                unmask();
            }
        }
    }
    let mut vm = BareVm::start_with_vmm(options(0), routine, |_| thread::sleep(NAP));
    vm.wait_for_rounds(1)?;
    // The guest spends most of a round waiting, masked, for a PMI that must not come.
    preempt_the_guest(|| vm.wait_for_rounds(20))?;
    vm.finish()
}

const NAP: Duration = Duration::from_micros(5);

/// The samples that a thread gets for `work`, and the branches that it ran.
fn sample_branches(period: u64, work: &mut dyn FnMut()) -> (u64, u64) {
    const DATA_HEAD: usize = 1024;
    const EMPTY_SAMPLE_SIZE: u64 = 8;

    let event = Event::user_branches(period);
    let file = Some(FileOffset::new(event.file().try_clone().unwrap(), 0));
    let ring = MmapRegion::<()>::build(file, 2 * 4096, libc::PROT_READ, libc::MAP_SHARED).unwrap();
    let branches = event.count(work);
    let written: u64 = ring.as_volatile_slice().read_obj(DATA_HEAD).unwrap();
    (written / EMPTY_SAMPLE_SIZE, branches)
}

/// The thesis' experiment (4.4.2), with fewer PMIs and a shorter period.
pub fn a_process_gets_all_its_pmis_beside_a_guest_that_masks_its_own() -> Outcome {
    const PERIOD: u64 = 1000;
    const PMIS_A_TURN: u64 = 100;
    const TURNS: u64 = 10;

    extern "C" fn routine(mailbox: &Mailbox) {
        prepare(mailbox, handle_pmi_and_unmask);
        take_a_pmi(mailbox);
        apic::write(LVTPC, AS_NMI | MASKED);
        spin(mailbox);
    }
    let mut vm = start(routine);
    vm.wait_for_rounds(1)?;
    let (samples, branches) = preempt_the_guest(|| {
        sample_branches(PERIOD, &mut || {
            for _ in 0..TURNS {
                known_loop(PMIS_A_TURN * PERIOD);
                vm.wait_for_a_round();
            }
        })
    });
    vm.finish()?;
    ensure(
        samples == branches / PERIOD && samples >= TURNS * PMIS_A_TURN,
        format!("the host got {samples} PMIs for {branches} branches"),
    )
}
