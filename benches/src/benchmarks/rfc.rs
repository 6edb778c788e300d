//! The basic and multiplexed sampling of the RFC that became upstream's mediated vPMU.

use std::arch::x86_64::__cpuid;

use anyhow::Result;
use tallyvm_guest_tests::pmu::workload::known_loop;

use super::Benchmark;
use super::published::{Published, RFC};
use crate::figure::{Figure, Quantity};
use crate::gauge::Gauge;
use crate::mode::Mode;
use crate::recording::{ADDED, Comparison, Recording};
use crate::tools::Program;

const BASIC: &str = "basic";
const MULTIPLEXED: &str = "multiplexed";
const ITERATIONS: u64 = 2_000_000_000;
/// Three of the lab's timer ticks, at which perf rotates its events.
const LAB_ITERATIONS: u64 = 52_500_000;

const fn published(
    source: &'static str,
    modes: &'static [Mode],
    rows: &'static [(&'static str, &'static [f64])],
) -> Published {
    Published {
        table: ADDED,
        authors: RFC,
        source,
        quantity: Quantity::Percent,
        modes,
        rows,
    }
}

pub const BENCHMARK: Benchmark = Benchmark {
    title: "Basic and multiplexed sampling",
    method: "perf record -F 1000 -a --overwrite, beside a loop. Multiplexed is ten events of instructions. \
        Basic is six, or as many as there are general counters. The RFC ran SPECint 2017 instead. \
        In the lab, equal events often overflow together and share a PMI.",
    programs: &[Program::Perf],
    published: &[published(
        "its emulated vPMU, and its passthrough with selectors intercepted",
        &[Mode::Emulated, Mode::Mediated],
        &[(BASIC, &[33.62, 6.21]), (MULTIPLEXED, &[79.32, 10.45])],
    )],
    ..Benchmark::new("rfc", measure)
};

pub const WITH_FILTER: Benchmark = Benchmark {
    name: "rfc-filter",
    title: "Basic and multiplexed sampling, with an event filter",
    method: "As rfc, with --pmu-allow cycles,instructions.",
    modes: Mode::GUESTS_WITH_PMU,
    flags: &["--pmu-allow", "cycles,instructions"],
    published: &[published(
        "passthrough with event filters",
        &[Mode::Mediated],
        &[(BASIC, &[6.21]), (MULTIPLEXED, &[10.45])],
    )],
    ..BENCHMARK
};

pub const WITH_SELECTORS: Benchmark = Benchmark {
    name: "rfc-selectors",
    title: "Basic and multiplexed sampling, with selectors passed through",
    method: "As rfc, with --pmu-msrs counters,globals,selectors, which rules out a filter.",
    modes: Mode::PASSTHROUGH,
    flags: super::benchmark::WITH_SELECTORS,
    published: &[published(
        "all passthrough",
        &[Mode::PmuPassthrough],
        &[(BASIC, &[4.24]), (MULTIPLEXED, &[7.34])],
    )],
    ..BENCHMARK
};

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let iterations = gauge.scaled(ITERATIONS, LAB_ITERATIONS);
    let run = || Ok(gauge.once(|| known_loop(iterations)));
    let general_counters = __cpuid(0xa).eax.to_le_bytes()[1];
    let mut comparison = Comparison::new(gauge, run)?;
    for (row, events) in [(BASIC, general_counters.min(6)), (MULTIPLEXED, 10)] {
        let events = "-e instructions ".repeat(events.into());
        let mut recording = Recording::start(&format!("-F 1000 {events} -a --overwrite"))?;
        comparison.add(row, gauge, &mut recording, run)?;
        recording.finish("period")?;
    }
    Ok(comparison.figures())
}
