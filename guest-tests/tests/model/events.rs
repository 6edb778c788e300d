//! What each event counts in code whose every instruction is known.

use tallyvm_guest_tests::on_host;
use tallyvm_guest_tests::pmu::msr::*;

use crate::{ALL_COUNTERS, PROBE_INSTRUCTIONS, Pmu, RDPMC_FIXED, bare_metal, least, probe};

const LOADS: u64 = 0x81d0;
const STORES: u64 = 0x82d0;

#[test]
fn events_count_exactly() {
    // Bochs has one main loop for one CPU, and another for several.
    for cpus in [1, 2] {
        on_host(bare_metal().cpus(cpus), || {
            let pmu = Pmu::take();
            branches_are_told_apart(&pmu);
            mask_invert_and_edge_filter_cycles(&pmu);
            loads_and_stores_count_instructions(&pmu);
            faults_and_interrupts_add_nothing(&pmu);
            toy_cache_and_predictor_count(&pmu);
            ring_filters_and_enables_apply(&pmu);
            fixed_counters_count_instructions(&pmu);
        });
    }
}

/// Checks what counter 0 makes of `code` in user mode, for each selector.
#[track_caller]
pub fn check(pmu: &Pmu, mut code: impl FnMut(u32) -> u32, expected: &[(u64, u32)]) {
    for &(selector, count) in expected {
        pmu.start(0, selector | EVTSEL_USR);
        assert_eq!(code(0), count, "selector {selector:#x}");
    }
}

pub const BRANCHY_INSTRUCTIONS: u32 = 14 + PROBE_INSTRUCTIONS;

#[rustfmt::skip]
pub fn branchy(counter: u32) -> u32 {
    probe!(counter, &mut [],
        "mov ecx, 5",
        "2: loop 2b",
        "xor eax, eax",
        "jz 3f", // Taken, though it leads to the next instruction.
        "3: jnz 4f",
        "4: call 5f",
        "jmp 6f",
        "5: ret",
        "6: mov eax, 39", // getpid
        "syscall"
    )
}

fn branches_are_told_apart(pmu: &Pmu) {
    let expected = [
        (EVENT_INSTRUCTIONS, BRANCHY_INSTRUCTIONS),
        (0x003c, BRANCHY_INSTRUCTIONS), // core cycles
        (0x013c, BRANCHY_INSTRUCTIONS), // reference cycles
        (EVENT_BRANCHES, 11),
        (0x01c4, 7), // conditional
        (0x02c4, 1), // near calls
        (0x08c4, 1), // near returns
        (0x10c4, 2), // not taken
        (0x20c4, 8), // near and taken
        (0x40c4, 1), // far
        (0x010e, 0), // micro-operations, which are not modelled
    ];
    check(pmu, branchy, &expected);
}

fn mask_invert_and_edge_filter_cycles(pmu: &Pmu) {
    const EDGE: u64 = 1 << 18;
    const INVERT: u64 = 1 << 23;
    let at_least = |branches: u64| EVENT_BRANCHES | branches << 24;
    let expected = [
        (at_least(1), 11),
        (at_least(2), 0),
        (at_least(1) | INVERT, BRANCHY_INSTRUCTIONS - 11),
        (at_least(1) | EDGE, 3),
    ];
    check(pmu, branchy, &expected);
}

#[rustfmt::skip]
fn loads_and_stores_count_instructions(pmu: &Pmu) {
    let code = |counter| probe!(counter, &mut [0; 64],
        "mov [rsi], eax",
        "mov eax, [rsi]",
        "cmp rax, [rsi + 8]",
        "inc dword ptr [rsi]",
        "lea rax, [rsi]",
        "push rax",
        "pop rax"
    );
    check(pmu, code, &[(LOADS, 4), (STORES, 3), (0x83d0, 6)]);
}

/// Fills untouched memory 100 times: the first pass faults on every page, and timer interrupts fall
/// into later ones.
#[rustfmt::skip]
pub fn interrupted_fills(counter: u32) -> u32 {
    // The allocator hands out fresh pages for a block as large as this.
    probe!(counter, &mut vec![0; 64 << 20],
        "mov edx, 100",
        "2: mov rdi, rsi",
        "mov ecx, 0x100000",
        "rep stosb",
        "dec edx",
        "jnz 2b"
    )
}

fn faults_and_interrupts_add_nothing(pmu: &Pmu) {
    let expected = [
        (EVENT_INSTRUCTIONS, 501 + PROBE_INSTRUCTIONS),
        (EVENT_BRANCHES, 100),
        (STORES, 100),
        (LOADS, 0),
    ];
    check(pmu, interrupted_fills, &expected);
}

#[rustfmt::skip]
fn toy_cache_and_predictor_count(pmu: &Pmu) {
    const REFERENCES: u64 = 0x4f2e;
    const MISSES: u64 = 0x412e;
    const MISPREDICTIONS: u64 = 0xc5;

    // The two lines evict each other from the inner cache only.
    let mut buffer = vec![1; 0x10000];
    let loads = |counter| probe!(counter, &mut buffer,
        "clflush [rsi]",
        "clflush [rsi + 0x8000]",
        "mov al, [rsi]",
        "mov al, [rsi]",
        "mov al, [rsi + 0x8000]",
        "mov al, [rsi]"
    );
    check(pmu, loads, &[(REFERENCES, 3), (MISSES, 2), (REFERENCES, 3), (MISSES, 2)]);

    // Each inner loop is mispredicted at both ends, and the outer one too. That is one fewer for a
    // loop whose entry in the predictor happens to start as taken.
    pmu.start(0, MISPREDICTIONS | EVTSEL_USR);
    let mispredictions = probe!(0, &mut [],
        "mov edx, 50",
        "2: mov ecx, 10",
        "3: loop 3b",
        "dec edx",
        "jnz 2b"
    );
    assert!((100..=102).contains(&mispredictions), "{mispredictions}");
}

fn ring_filters_and_enables_apply(pmu: &Pmu) {
    let count = |selector| {
        pmu.write(EVTSEL0, EVENT_INSTRUCTIONS | selector);
        least(|| branchy(0))
    };
    let kernel = count(EVTSEL_EN | EVTSEL_OS);
    assert!(kernel > 0);
    let both = EVTSEL_OS | EVTSEL_USR;
    assert_eq!(count(EVTSEL_EN | both), kernel + BRANCHY_INSTRUCTIONS);
    assert_eq!(count(EVTSEL_EN), 0);
    assert_eq!(count(both), 0);
    pmu.write(GLOBAL_CTRL, ALL_COUNTERS - 1);
    assert_eq!(count(EVTSEL_EN | both), 0);
}

fn fixed_counters_count_instructions(pmu: &Pmu) {
    const OS: u64 = 1;
    const USR: u64 = 2;
    for counter in 0..3 {
        let count = |rings: u64, enabled: bool| {
            pmu.write(FIXED_CTR_CTRL, rings << (4 * counter));
            pmu.write(GLOBAL_CTRL, u64::from(enabled) << (32 + counter));
            branchy(RDPMC_FIXED + counter)
        };
        assert_eq!(count(USR, true), BRANCHY_INSTRUCTIONS);
        assert!(count(OS, true) > BRANCHY_INSTRUCTIONS);
        assert_eq!(count(0, true), 0);
        assert_eq!(count(OS | USR, false), 0);
    }
}
