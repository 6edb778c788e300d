//! The four-event `perf record` of Like Xu's mail, and its exits by reason.

use std::process;

use anyhow::Result;
use tallyvm_guest_tests::pmu::meter;
use tallyvm_guest_tests::pmu::workload::known_loop;

use super::Benchmark;
use super::published::{MAIL, Published};
use crate::figure::{Figure, Quantity, Sample};
use crate::gauge::Gauge;
use crate::mode::Mode;
use crate::recording::{Comparison, Recording};
use crate::tools::Program;

const BY_REASON: &str = "Exits by reason, while profiled";
const EVENTS: &str = "cpu-cycles,instructions,branch-instructions,cache-misses";
const ITERATIONS: u64 = 2_000_000_000;
const LAB_ITERATIONS: u64 = 35_000_000;
/// The basic exit reasons of the SDM's appendix C, by Linux's names.
const REASONS: [(&str, u8); 8] = [
    ("EXTERNAL_INTERRUPT", 1),
    ("MSR_WRITE", 32),
    ("MSR_READ", 31),
    ("RDPMC", 15),
    ("EXCEPTION_NMI", 0),
    ("EPT_VIOLATION", 48),
    ("NMI_WINDOW", 8),
    ("PREEMPTION_TIMER", 52),
];
const OTHERS: &str = "others";

pub const BENCHMARK: Benchmark = Benchmark {
    title: "perf record with four events",
    method: "Cycles, instructions, branches and cache misses, each at 4 kHz, beside a loop. The exits by \
        reason are the simulator's own counts, so only the lab has them.",
    programs: &[Program::Perf],
    published: &[Published {
        table: BY_REASON,
        authors: MAIL,
        source: "a trace of unstated length",
        quantity: Quantity::Exits,
        modes: &[Mode::Emulated],
        rows: &[
            (REASONS[0].0, &[146_820.]),
            (REASONS[1].0, &[126_301.]),
            (REASONS[2].0, &[17_009.]),
            (REASONS[3].0, &[9710.]),
            (REASONS[4].0, &[7295.]),
            (REASONS[5].0, &[2493.]),
            (REASONS[6].0, &[107.]),
            (OTHERS, &[1985.]),
        ],
    }],
    ..Benchmark::new("four-events", measure)
};

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let iterations = gauge.scaled(ITERATIONS, LAB_ITERATIONS);
    let run = || Ok(gauge.once(|| known_loop(iterations)));
    let mut comparison = Comparison::new(gauge, run)?;
    let mut recording = Recording::start(&format!("-e {EVENTS} -t {}", process::id()))?;
    let mut by_reason = Vec::new();
    comparison.add("perf record", gauge, &mut recording, || {
        if !gauge.is_simulated || gauge.mode == Mode::BareMetal {
            return run();
        }
        let before = exits();
        let sample = run();
        let figure = |((row, after), (_, before)): ((_, u64), (_, u64))| {
            let exits = after.saturating_sub(before) as f64;
            Figure::new(
                BY_REASON,
                row,
                [Sample::default().with(Quantity::Exits, exits)],
            )
        };
        by_reason = exits().into_iter().zip(before).map(figure).collect();
        sample
    })?;
    recording.finish("period")?;
    Ok([comparison.figures(), by_reason].concat())
}

/// The exits so far for each row.
fn exits() -> Vec<(&'static str, u64)> {
    let is_listed = |number: &u8| REASONS.iter().any(|(_, listed)| listed == number);
    let others = (0..meter::EXIT_REASONS).filter(|number| !is_listed(number));
    let listed = REASONS.map(|(row, number)| (row, meter::exits_for(number)));
    [&listed[..], &[(OTHERS, others.map(meter::exits_for).sum())]].concat()
}
