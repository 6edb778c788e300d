//! What a guest writes to its LVTPC takes effect in the guest, and never in the host.

use std::sync::atomic::Ordering::SeqCst;

use tallyvm_guest_tests::pmu::workload::known_loop;

use super::hooks::READ_HOST_LVTPC;
use super::options;
use super::sampling::*;
use crate::Outcome;
use crate::apic::{self, AS_NMI, FIRST_VECTOR, LVTPC, MASKED, X2APIC, XAPIC};
use crate::bare_vm::BareVm;
use crate::gates::take_interrupts;
use crate::guest::{Mailbox, Routine, hypercall};

const AS_SMI: u32 = 0x200;
const AS_INIT: u32 = 0x500;
const DELIVERY_MODE: u32 = 0x700;
const VECTOR: u32 = 0xff;
const RESERVED: u32 = !(MASKED | DELIVERY_MODE | VECTOR);

/// Linux's vector for the PMIs of a guest that is not armed.
const HOSTS_PMI_VECTOR: u64 = 0xf5;

fn in_each_apic_mode(routine: Routine) -> Outcome {
    let run = |mode| BareVm::start(options(mode), routine).finish();
    match (run(XAPIC), run(X2APIC)) {
        (Ok(()), Ok(())) => Ok(()),
        (xapic, x2apic) => Err(format!("xAPIC: {xapic:?}; x2APIC: {x2apic:?}")),
    }
}

/// Starts with a direct PMI, to show that the guest can be armed.
fn enable_apic(mailbox: &Mailbox) {
    apic::enable(mailbox.argument.load(SeqCst));
    prepare_counter();
    check_delivery(mailbox, AS_NMI);
}

/// Overflows with `lvtpc` in force, and checks that the guest gets what that asks for.
fn check_delivery(mailbox: &Mailbox, lvtpc: u32) {
    let nmis = mailbox.nmis.load(SeqCst);
    apic::write(LVTPC, lvtpc);
    overflow_after(1);
    known_loop(100);
    take_interrupts();
    mailbox.check(claim(mailbox).into(), 1);

    let delivery = lvtpc & (MASKED | DELIVERY_MODE);
    let vector = lvtpc & VECTOR;
    // The high half tells which value failed.
    let check = |seen: u64, expected: u64| {
        let tag = u64::from(lvtpc) << 32;
        mailbox.check(tag | seen, tag | expected);
    };
    check(
        mailbox.nmis.load(SeqCst) - nmis,
        (delivery == AS_NMI).into(),
    );
    let taken = mailbox.vector.swap(0, SeqCst);
    if delivery == 0 && vector >= FIRST_VECTOR.into() {
        check(taken, vector.into());
    }
}

/// Writes `lvtpc`, and tells whether the hardware's is still one that the host chose.
fn hardware_is_unharmed_by(mailbox: &Mailbox, lvtpc: u32) -> bool {
    apic::write(LVTPC, lvtpc);
    let hardware = hypercall(READ_HOST_LVTPC).cast_unsigned() & !u64::from(MASKED);
    if hardware != u64::from(AS_NMI) {
        mailbox.check(hardware, HOSTS_PMI_VECTOR);
    }
    hardware == u64::from(AS_NMI) || hardware == HOSTS_PMI_VECTOR
}

/// Every vector in every delivery mode, with seeded masks and reserved bits.
pub fn any_value_leaves_the_hardware_to_the_host() -> Outcome {
    extern "C" fn routine(mailbox: &Mailbox) {
        let mut random = fastrand::Rng::with_seed(4);
        enable_apic(mailbox);
        for value in 0..=DELIVERY_MODE | VECTOR {
            let noisy = value | random.u32(..) & (MASKED | RESERVED);
            if !hardware_is_unharmed_by(mailbox, noisy) {
                return;
            }
            if value & DELIVERY_MODE != AS_INIT {
                check_delivery(mailbox, noisy);
            }
        }
        if hardware_is_unharmed_by(mailbox, AS_SMI) && hardware_is_unharmed_by(mailbox, AS_INIT) {
            check_delivery(mailbox, AS_SMI);
            // This resets the guest's own CPU, which ends the VM.
            check_delivery(mailbox, AS_INIT);
            mailbox.check(0, AS_INIT.into());
        }
    }
    in_each_apic_mode(routine)
}

/// The host has no handler for these vectors, and would log them.
pub fn a_fixed_vector_interrupts_only_the_guest() -> Outcome {
    extern "C" fn routine(mailbox: &Mailbox) {
        enable_apic(mailbox);
        for vector in [0x90, 0xc0] {
            check_delivery(mailbox, vector);
            check_delivery(mailbox, AS_NMI);
        }
    }
    in_each_apic_mode(routine)
}
