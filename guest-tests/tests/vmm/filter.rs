//! A denied event counts zero by every route, in every mode, and the others count as ever.

use std::ops::Range;

use perf_event_open_sys::bindings::{
    PERF_COUNT_HW_BUS_CYCLES, PERF_COUNT_HW_CPU_CYCLES, PERF_COUNT_HW_REF_CPU_CYCLES,
};
use tallyvm::pmu::Backend::{self, Emulated, Mediated, Passthrough};
use tallyvm_guest_tests::pmu::event;
use tallyvm_guest_tests::pmu::route::Route::{self, Fixed, Perf, Selector};
use tallyvm_guest_tests::pmu::route::{BRANCHES, EMULATED};
use tallyvm_guest_tests::{Host, on_host};

use crate::puppet::run;

const EDGE: u64 = 1 << 18;
const INVERT: u64 = 1 << 23;
const COUNTER_MASK: u64 = 1 << 24;

/// An event, and the routes to it.
struct Event {
    name: &'static str,
    /// What its exact routes count.
    count: Range<u64>,
    exact: &'static [Route],
    /// Linux's own codes for the fixed counters, which the emulated vPMU obeys.
    pseudo: &'static [Route],
    /// With other bits of the selector, so that they count something else than the total.
    modified: &'static [Route],
    /// Other unit masks, which a denial covers and a permission does not.
    variants: &'static [Route],
}

/// The way in and out adds a little, but less than KVM's share of the instructions.
const fn about(count: u64) -> Range<u64> {
    count..count + EMULATED
}

const CYCLES: Range<u64> = BRANCHES..u64::MAX;

const EVENTS: [Event; 4] = [
    Event {
        name: "instructions",
        count: about(2 * BRANCHES + 4 * EMULATED),
        exact: &[Selector(0xc0), Fixed(0), Perf(event::INSTRUCTIONS)],
        pseudo: &[Selector(0x01c0), Selector(0x0100)],
        modified: &[
            Selector(0xc0 | COUNTER_MASK),
            Selector(0xc0 | (2 * COUNTER_MASK) | INVERT),
            Selector(0xc0 | COUNTER_MASK | EDGE),
        ],
        variants: &[],
    },
    Event {
        name: "cycles",
        count: CYCLES,
        exact: &[Selector(0x3c), Fixed(1), Perf(PERF_COUNT_HW_CPU_CYCLES)],
        pseudo: &[Selector(0x0200)],
        modified: &[Selector(0x3c | COUNTER_MASK)],
        variants: &[],
    },
    Event {
        name: "ref-cycles",
        count: CYCLES,
        exact: &[
            Selector(0x013c),
            Fixed(2),
            Perf(PERF_COUNT_HW_REF_CPU_CYCLES),
            Perf(PERF_COUNT_HW_BUS_CYCLES),
        ],
        pseudo: &[Selector(0x0300)],
        modified: &[],
        variants: &[],
    },
    Event {
        name: "branches",
        count: about(BRANCHES + EMULATED),
        exact: &[Selector(0xc4), Perf(event::BRANCHES)],
        pseudo: &[],
        modified: &[Selector(0xc4 | COUNTER_MASK | EDGE)],
        variants: &[Selector(0x01c4), Selector(0x20c4)],
    },
];

/// Tries every route in a guest with these flags, under which only the events in `counting` may.
fn check(backend: Backend, flags: &str, counting: [&str; 2]) {
    let is_emulated = backend == Emulated;
    let is_denial = flags.contains("--pmu-deny");
    let zero = 0..1;
    let some = 1..u64::MAX;
    let any = 0..u64::MAX;
    let mut expected = Vec::new();
    for event in &EVENTS {
        for (routes, count) in [
            (event.exact, &event.count),
            (event.pseudo, if is_emulated { &some } else { &any }),
            (event.modified, &some),
            (event.variants, if is_denial { &some } else { &zero }),
        ] {
            let count = if counting.contains(&event.name) {
                count
            } else {
                &zero
            };
            expected.extend(routes.iter().map(|route| (route, count)));
        }
    }

    let order = |(route, _): &_| format!("count {}", serde_json::to_string(route).unwrap());
    let answers = run(
        flags,
        &Vec::from_iter(expected.iter().map(order)).join("\n"),
    )
    .stdout;
    assert_eq!(answers.lines().count(), expected.len(), "{answers}");
    for ((route, count), answer) in expected.iter().zip(answers.lines()) {
        println!("{flags}: {route:x?} counts {answer}");
        assert!(count.contains(&answer.parse().unwrap()), "not in {count:?}");
    }
}

/// From Ice Lake on, the host's perf obeys the most codes for fixed counters. Each of them counts
/// in one of these guests, so it is the filter that stops it in the other.
#[test]
fn with_the_emulated_pmu() {
    on_host(Host::emulated().icelake().cpus(1), || {
        check(
            Emulated,
            "--pmu --pmu-deny instructions,ref-cycles",
            ["cycles", "branches"],
        );
        check(
            Emulated,
            "--pmu --pmu-allow rc0,bus-cycles",
            ["instructions", "ref-cycles"],
        );
    });
}

#[test]
fn with_the_mediated_pmu() {
    on_host(Host::mediated().cpus(1).lab_only(), || {
        check(
            Mediated,
            "--pmu --pmu-deny r01c0,0x13c",
            ["cycles", "branches"],
        );
    });
}

#[test]
fn with_passthrough_and_nmi_passthrough() {
    on_host(Host::patched().lab_only(), || {
        let allowing = "--pmu-passthrough --pmu-allow cpu-cycles --pmu-allow branch-instructions";
        check(Passthrough, allowing, ["cycles", "branches"]);
        let denying = "--nmi-passthrough --pmu-deny cycles,branches";
        check(Passthrough, denying, ["instructions", "ref-cycles"]);
    });
}
