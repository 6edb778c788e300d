//! The benchmarks. A new one is a file here with a `BENCHMARK`, which [`ALL`] lists.

mod call_tree;
mod density;
mod exit;
mod four_events;
mod latency;
mod lbr;
mod msr;
mod nginx;
mod pmi;
mod rfc;
mod switch;

use anyhow::Result;

use crate::figure::{Figure, Quantity};
use crate::gauge::Gauge;
use crate::mode::Mode;
use crate::site::Site;
use crate::tools::Program;

/// Every benchmark, in the order of the report.
pub const ALL: &[&Benchmark] = &[
    &msr::BENCHMARK,
    &msr::WITH_SELECTORS,
    &pmi::BENCHMARK,
    &exit::BENCHMARK,
    &call_tree::BENCHMARK,
    &nginx::BENCHMARK,
    &lbr::BENCHMARK,
    &rfc::BENCHMARK,
    &rfc::WITH_FILTER,
    &rfc::WITH_SELECTORS,
    &four_events::BENCHMARK,
    &latency::BENCHMARK,
    &switch::BENCHMARK,
    &density::BENCHMARK,
];

/// The flag of `tallyvm run` that not every processor allows.
pub const WITH_LBR: &str = "--pmu-lbr";
const WITH_SELECTORS: &[&str] = &["--pmu-msrs", "counters,globals,selectors"];

const THESIS: &str = "the thesis";
/// The columns of its tables of whole workloads.
const THESIS_MODES: &[Mode] = &[Mode::BareMetal, Mode::Emulated, Mode::NmiPassthrough];
const RFC: &str = "the RFC";
const MAIL: &str = "the mail";

/// One thing to measure in several modes.
#[derive(Debug)]
pub struct Benchmark {
    /// What the filter matches, and the result file records.
    pub name: &'static str,
    /// Its heading.
    pub title: &'static str,
    /// What a reader must know to understand the figures.
    pub method: &'static str,
    /// The modes that apply.
    pub modes: &'static [Mode],
    /// Runs in the system under test, as root and pinned, in a directory of its own.
    pub measure: fn(&Gauge) -> Result<Vec<Figure>>,
    /// Runs on the host, and starts the probe that calls `measure`.
    pub conduct: fn(&Site) -> Result<Vec<Figure>>,
    /// More flags for `tallyvm run`.
    pub flags: &'static [&'static str],
    /// What `measure` finds in its directory and on `PATH`.
    pub programs: &'static [Program],
    /// Others' figures for its tables.
    pub published: &'static [Published],
}

impl Benchmark {
    /// A benchmark in every mode with a PMU, which needs nothing else.
    const fn new(name: &'static str, measure: fn(&Gauge) -> Result<Vec<Figure>>) -> Self {
        Self {
            name,
            title: name,
            method: "",
            modes: Mode::WITH_PMU,
            measure,
            conduct: |site| site.run_probe(),
            flags: &[],
            programs: &[],
            published: &[],
        }
    }
}

/// A table that others have published, with our names for its rows and columns.
#[derive(Debug)]
pub struct Published {
    /// The title of the table of ours that it stands beside.
    pub table: &'static str,
    /// Whose it is. The page's introduction says who they are.
    pub authors: &'static str,
    /// Where in their work it is, and how its columns became ours.
    pub source: &'static str,
    /// What its numbers count.
    pub quantity: Quantity,
    /// Its columns.
    pub modes: &'static [Mode],
    /// Each row's label, and its number in each column.
    pub rows: &'static [(&'static str, &'static [f64])],
}

/// One benchmark in one mode.
pub type Step = (&'static Benchmark, Mode);

/// Every benchmark in every mode that applies.
pub fn steps() -> impl Iterator<Item = Step> {
    (ALL.iter()).flat_map(|&benchmark| benchmark.modes.iter().map(move |&mode| (benchmark, mode)))
}

/// The benchmark of that name.
pub fn named(name: &str) -> Option<&'static Benchmark> {
    ALL.iter().copied().find(|benchmark| benchmark.name == name)
}
