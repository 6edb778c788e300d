//! What describes a benchmark.

use anyhow::Result;

use super::published::Published;
use crate::figure::Figure;
use crate::gauge::Gauge;
use crate::mode::Mode;
use crate::site::{Probe, Site};
use crate::tools::Program;

/// The flag of `tallyvm run` that not every processor allows.
pub const WITH_LBR: &str = "--pmu-lbr";
/// The flags that also pass the event selectors through.
pub const WITH_SELECTORS: &[&str] = &["--pmu-msrs", "counters,globals,selectors"];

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
    pub run_on_host: fn(&Site) -> Result<Vec<Figure>>,
    /// More flags for `tallyvm run`.
    pub flags: &'static [&'static str],
    /// What `measure` finds in its directory and on `PATH`.
    pub programs: &'static [Program],
    /// What `tallyvm doctor` must list among the host's features.
    pub feature: Option<&'static str>,
    /// Whether its counts depend on the scheduler, so that the report shows their spread.
    pub is_erratic: bool,
    /// Others' figures for its tables.
    pub published: &'static [Published],
}

impl Benchmark {
    /// A benchmark in every mode with a PMU, which needs nothing else.
    pub(super) const fn new(
        name: &'static str,
        measure: fn(&Gauge) -> Result<Vec<Figure>>,
    ) -> Self {
        Self {
            name,
            title: name,
            method: "",
            modes: Mode::WITH_PMU,
            measure,
            run_on_host: |site| site.run_probe(),
            flags: &[],
            programs: &[],
            feature: None,
            is_erratic: false,
            published: &[],
        }
    }
}

impl From<&Benchmark> for Probe {
    fn from(benchmark: &Benchmark) -> Self {
        Self {
            benchmark: benchmark.name,
            flags: benchmark.flags,
            programs: benchmark.programs,
        }
    }
}
