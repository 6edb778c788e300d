//! The thesis' table 4.2.

use anyhow::{Result, ensure};
use tallyvm_guest_tests::pmu::cost::{BRANCHES, interrupts};
use tallyvm_guest_tests::pmu::event::{self, Event};
use tallyvm_guest_tests::pmu::workload::known_loop;

use super::Benchmark;
use super::published::{Published, THESIS};
use crate::figure::{Figure, Quantity, Sample};
use crate::gauge::Gauge;
use crate::mode::Mode;

const EACH: &str = "One PMI";
const WHOLE: &str = "The whole program";
/// The program ends before this one has passed.
const NEVER: u64 = 2 * BRANCHES;
/// The first is what the others' PMIs are added to.
const ROWS: [(&str, u32, u64); 6] = [
    ("", event::BRANCHES, NEVER),
    ("", event::BRANCHES, 10_000),
    ("", event::BRANCHES, 1000),
    ("", event::BRANCHES, 100),
    ("cycles, ", event::CYCLES, 200),
    ("instructions, ", event::INSTRUCTIONS, 200),
];
const PUBLISHED_MODES: &[Mode] = &[
    Mode::BareMetal,
    Mode::Emulated,
    Mode::PmuPassthrough,
    Mode::NmiPassthrough,
];

pub const BENCHMARK: Benchmark = Benchmark {
    title: "A performance-monitoring interrupt (PMI)",
    method: "The thesis' program A.1: a loop of 100,000 branches under a counter of user-mode \
        branches, with a PMI after each period. Two rows count other events instead. \
        For one PMI, the program without any is subtracted, \
        and the rest divided by the PMIs that the kernel handled. The thesis also timed the opening \
        of the counter.",
    published: &[
        Published {
            table: EACH,
            authors: THESIS,
            source: "worked out from table 4.2",
            quantity: Quantity::Nanoseconds,
            modes: PUBLISHED_MODES,
            rows: &[
                ("period 10000", &[3400., 31000., 14000., 7100.]),
                ("period 1000", &[2060., 24350., 10810., 3470.]),
                ("period 100", &[1953., 23981., 10272., 3076.]),
            ],
        },
        Published {
            table: WHOLE,
            authors: THESIS,
            source: "table 4.2",
            quantity: Quantity::Nanoseconds,
            modes: PUBLISHED_MODES,
            rows: &[
                ("period 200000", &[0.2e6, 0.2e6, 0.2e6, 0.2e6]),
                ("period 10000", &[0.234e6, 0.51e6, 0.34e6, 0.271e6]),
                ("period 1000", &[0.406e6, 2.635e6, 1.281e6, 0.547e6]),
                ("period 100", &[2.153e6, 24.181e6, 10.472e6, 3.276e6]),
            ],
        },
    ],
    ..Benchmark::new("pmi", measure)
};

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let mut each = Vec::new();
    let mut whole = Vec::new();
    let mut without_pmis = Sample::default();
    for (name, event, period) in ROWS {
        let row = format!("{name}period {period}");
        let runs = gauge.collect(|| Ok(program(gauge, event, period)))?;
        let totals = runs
            .iter()
            .map(|(run, pmis)| run.clone().with(Quantity::Pmis, *pmis as f64));
        whole.push(Figure::new(WHOLE, &row, totals));
        if period == NEVER {
            without_pmis = Sample::median(&Vec::from_iter(runs.into_iter().map(|(run, _)| run)));
        } else {
            let all_took_pmis = runs.iter().all(|(_, pmis)| *pmis > 0);
            ensure!(all_took_pmis, "no PMI arrived at {row}");
            let shares = runs
                .into_iter()
                .map(|(run, pmis)| (run - &without_pmis) / pmis);
            each.push(Figure::new(EACH, &row, shares));
        }
    }
    Ok([each, whole].concat())
}

/// What the program took, and its PMIs. With a real processor's skid those may be fewer than were due.
fn program(gauge: &Gauge, event: u32, period: u64) -> (Sample, u64) {
    let before = interrupts("PMI:");
    let event = Event::in_user_mode(event, period);
    let run = gauge.once(|| _ = event.count(&mut || known_loop(BRANCHES)));
    (run, interrupts("PMI:") - before)
}
