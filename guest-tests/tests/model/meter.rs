//! The simulator's own counts, on bare metal and in a guest.

use std::thread;
use std::time::Duration;

use tallyvm_guest_tests::on_host;
use tallyvm_guest_tests::pmu::meter::{Reading, rdpmc};
use tallyvm_guest_tests::pmu::msr::*;

use crate::events::interrupted_fills;
use crate::real_mode::{HANDLER, STACK, run_in_real_mode};
use crate::{METER, PROBE_INSTRUCTIONS, Pmu, bare_metal, least, probe};

const METER_EXITS: u32 = METER;
const METER_CPUID_EXITS: u32 = METER + 0x100 + 10;
const METER_MSR_READS: u32 = METER + 2;
const METER_INSTRUCTIONS: u32 = METER + 4;

#[test]
fn meter_counts_exactly() {
    on_host(bare_metal(), || {
        let pmu = Pmu::take();
        msr_accesses_are_counted(&pmu);
        instructions_are_counted(&pmu);
        a_guest_reads_it_without_an_exit();
        a_handler_survives_an_exit_at_its_first_instruction();
        idle_cpus_execute_next_to_nothing();
    });
}

fn msr_accesses_are_counted(pmu: &Pmu) {
    let accesses = |work: &dyn Fn()| {
        least(|| {
            let reading = Reading::of(work);
            (reading.msr_reads, reading.msr_writes)
        })
    };
    assert_eq!(accesses(&|| ()), (0, 0));
    assert_eq!(accesses(&|| _ = rdpmc(0)), (1, 0));
    assert_eq!(accesses(&|| _ = pmu.read(PMC0)), (1, 0));
    assert_eq!(accesses(&|| pmu.write(PMC0, 0)), (0, 1));
}

fn instructions_are_counted(pmu: &Pmu) {
    let known = least(|| probe!(METER_INSTRUCTIONS, &mut [], "mov ecx, 99", "2: loop 2b"));
    assert_eq!(known, 100 + PROBE_INSTRUCTIONS);

    // It keeps in step with a counter through faults, interrupts and string instructions.
    pmu.start(0, EVENT_INSTRUCTIONS | EVTSEL_OS | EVTSEL_USR);
    let lead = || least(|| rdpmc_difference(0, METER_INSTRUCTIONS));
    let before = lead();
    interrupted_fills(0);
    assert_eq!(lead(), before);
    pmu.write(EVTSEL0, 0);
}

#[inline(never)]
fn rdpmc_difference(first: u32, second: u32) -> u64 {
    let first = rdpmc(first);
    rdpmc(second).wrapping_sub(first)
}

fn a_guest_reads_it_without_an_exit() {
    const CPUID: &[u8] = &[0x0f, 0xa2];
    const NOP: &[u8] = &[0x90];
    // The host's own Linux intercepts this read, and emulates it without touching the register.
    const READ_MTRR_TYPE: &[u8] = &[0x66, 0xb9, 0xff, 0x02, 0, 0, 0x0f, 0x32];

    let count = |meter: u32, instructions: &[u8]| {
        let read = [&[0x66, 0xb9][..], &meter.to_le_bytes(), &[0x0f, 0x33]].concat(); // mov ecx; rdpmc
        let code = [&read, &[0x89, 0xc6][..], instructions, &read].concat(); // mov si, ax
        least(|| {
            let registers = run_in_real_mode(&code);
            registers.rax.wrapping_sub(registers.rsi) & 0xffff
        })
    };
    assert_eq!(count(METER_EXITS, NOP), 0);
    assert_eq!(count(METER_EXITS, CPUID), 1);
    assert_eq!(count(METER_EXITS, READ_MTRR_TYPE), 1);
    assert_eq!(count(METER_CPUID_EXITS, CPUID), 1);
    assert_eq!(count(METER_CPUID_EXITS, READ_MTRR_TYPE), 0);
    assert_eq!(
        count(METER_MSR_READS, READ_MTRR_TYPE),
        count(METER_MSR_READS, CPUID)
    );
}

/// The handler's page is not mapped yet, so fetching it exits. Bochs used to resume such a guest at the
/// instruction that had faulted.
fn a_handler_survives_an_exit_at_its_first_instruction() {
    const DIVIDE_BY_ZERO: &[u8] = &[0xf6, 0xf3]; // div bl
    const FRAME_SIZE: u64 = 6;
    let registers = run_in_real_mode(DIVIDE_BY_ZERO);
    assert_eq!(registers.rip, HANDLER + 1);
    assert_eq!(registers.rsp, STACK - FRAME_SIZE);
}

fn idle_cpus_execute_next_to_nothing() {
    let idle = Reading::of(|| thread::sleep(Duration::from_secs(1)));
    assert!(idle.instructions < 3_500_000, "over 0.1% busy: {idle:?}");
}
