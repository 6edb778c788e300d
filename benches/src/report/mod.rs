//! Results arranged in tables, for the terminal and for the page.

mod chart;
mod page;
mod text;

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use indicatif::HumanFloatCount;
use tallyvm_guest_tests::pmu::cycle_model;

pub(crate) use text::markdown;
pub use text::printable;

use crate::benchmarks::{self, Benchmark, Published};
use crate::figure::{Figure, Quantity, Spread};
use crate::mode::Mode;
use crate::results::{Boot, Outcome, Results};

/// All that is shown of some results.
#[derive(Debug)]
pub struct Report<'a> {
    results: &'a Results,
    sections: Vec<Section<'a>>,
}

/// One benchmark. A file from a later release may have some that this one does not know.
#[derive(Debug)]
struct Section<'a> {
    name: &'a str,
    known: Option<&'static Benchmark>,
    /// By title.
    tables: IndexMap<&'a str, Table<'a>>,
}

type Table<'a> = BTreeMap<Quantity, Grid<'a>>;

/// One quantity, by row and mode.
#[derive(Debug)]
struct Grid<'a> {
    quantity: Quantity,
    shows_spread: bool,
    rows: IndexMap<&'a str, Cells>,
}

type Cells = BTreeMap<Mode, Spread>;

impl<'a> Report<'a> {
    /// Arranges the results.
    pub fn of(results: &'a Results) -> Self {
        let chosen = results.chosen();
        let mut sections = Vec::new();
        for measurements in chosen.chunk_by(|a, b| a.1.benchmark == b.1.benchmark) {
            let name = &measurements[0].1.benchmark;
            let mut section = Section {
                name,
                known: benchmarks::named(name),
                tables: IndexMap::new(),
            };
            for (_, measurement) in measurements {
                if let Outcome::Figures(figures) = &measurement.outcome {
                    for figure in figures {
                        section.add(figure, measurement.mode);
                    }
                }
            }
            sections.push(section);
        }
        sections.retain(|section| !section.tables.is_empty());
        let place = |name| benchmarks::ALL.iter().position(|it| it.name == name);
        sections.sort_by_key(|section| place(section.name).unwrap_or(usize::MAX));
        Self { results, sections }
    }

    /// What kind of figures ours are. Every table says it, so that none is quoted without.
    fn kind(&self) -> &'static str {
        if self.results.simulated {
            "simulated"
        } else {
            "measured"
        }
    }

    fn introduction(&self) -> [String; 2] {
        let machine = &self.results.machine;
        let origin = if self.results.simulated {
            format!(
                "SIMULATED, on {} ({}). Counts are for host and guest together. The simulator's clock \
                 runs at one cycle an instruction, so nothing here is a time on real hardware.",
                machine.name, machine.processor
            )
        } else {
            format!(
                "Measured on {} ({}). Cycles are those of the time-stamp counter.",
                machine.name, machine.processor
            )
        };
        let legend = "Each figure is the median of its runs. Where they vary, ± is half the \
            distance between the quartiles. × is the multiple of bare metal, or of the guest without a PMU.";
        [origin, legend.into()]
    }

    /// What the modelled cycles are, if a table has any.
    fn cycle_model(&self) -> Vec<String> {
        let mut tables = self.sections.iter().flat_map(|it| it.tables.values());
        if !tables.any(|table| table.contains_key(&Quantity::ModelledCycles)) {
            return Vec::new();
        }
        let [exit, msr_access, pmi] =
            [cycle_model::EXIT, cycle_model::MSR_ACCESS, cycle_model::PMI]
                .map(|price| number(price as f64));
        vec![
            "These are a model's estimates, not measurements. It knows nothing of caches.".into(),
            format!(
                "It charges one cycle for an instruction, and adds {msr_access} for an MSR access, {exit} \
                 for an exit and {pmi} for a PMI."
            ),
            "Those prices are worked out from the thesis' tables 4.1, 4.3 and 4.2, for a Xeon Silver \
             4114. docs/performance.md checks the model against the thesis' other figures."
                .into(),
        ]
    }

    /// A line for each boot that a figure comes from.
    fn sources(&self) -> Vec<String> {
        let chosen = self.results.chosen();
        let lines = self.results.boots.iter().filter_map(|boot| {
            let own = chosen.iter().filter(|(source, measurement)| {
                std::ptr::eq(*source, boot) && matches!(measurement.outcome, Outcome::Figures(_))
            });
            let modes = BTreeSet::from_iter(own.map(|(_, measurement)| measurement.mode));
            let patches = if boot.patched { "with" } else { "without" };
            (!modes.is_empty()).then(|| {
                format!(
                    "{}: Linux {}, {patches} PMU passthrough; tallyvm {}; CPU {}; {}",
                    list(&modes),
                    boot.kernel,
                    boot.tallyvm,
                    boot.cpu,
                    boot.date
                )
            })
        });
        lines.collect()
    }

    /// A line for each run of the test suite.
    fn tests(&self) -> Vec<String> {
        let line = |boot: &Boot| {
            let passed = boot.tests.as_ref()?.passed;
            let verdict = if passed { "passed" } else { "FAILED" };
            Some(format!("{verdict}: Linux {}; {}", boot.kernel, boot.date))
        };
        self.results.boots.iter().filter_map(line).collect()
    }

    /// The lists that follow the figures, by heading.
    fn notes(&self) -> impl Iterator<Item = (&'static str, Vec<String>)> {
        let all = [
            ("Modelled cycles", self.cycle_model()),
            ("Hosts", self.sources()),
            ("Tests", self.tests()),
            ("Not measured", self.gaps()),
        ];
        all.into_iter().filter(|(_, lines)| !lines.is_empty())
    }

    /// A line for each reason that a mode lacks figures.
    fn gaps(&self) -> Vec<String> {
        let mut gaps = BTreeMap::<_, Vec<_>>::new();
        for (_, measurement) in self.results.chosen() {
            let (verdict, reason) = match &measurement.outcome {
                Outcome::Figures(_) => continue,
                Outcome::Unavailable(reason) => ("needs another host setting", reason),
                Outcome::Failed(reason) => ("FAILED", reason),
            };
            let benchmarks = gaps.entry((measurement.mode, verdict, reason));
            benchmarks.or_default().push(&measurement.benchmark);
        }
        let line = |((mode, verdict, reason), names)| {
            format!("{mode} {verdict} ({}): {reason}", list(names))
        };
        gaps.into_iter().map(line).collect()
    }
}

impl<'a> Section<'a> {
    fn add(&mut self, figure: &'a Figure, mode: Mode) {
        let is_erratic = self.known.is_some_and(|it| it.is_erratic);
        let table = self.tables.entry(&figure.table).or_default();
        for (&quantity, &spread) in &figure.values {
            let grid = table.entry(quantity).or_insert(Grid {
                quantity,
                shows_spread: is_erratic || quantity.is_timed(),
                rows: IndexMap::new(),
            });
            grid.rows
                .entry(&figure.row)
                .or_default()
                .insert(mode, spread);
        }
    }

    fn title(&self) -> &str {
        self.known.map_or(self.name, |benchmark| benchmark.title)
    }

    /// What others have published for the table of that title.
    fn published(&self, table: &str) -> Option<(&'static Published, Grid<'static>)> {
        let published = self.known?.published.iter().find(|it| it.table == table)?;
        let cells = |values: &[f64]| {
            let spreads = values.iter().map(|&value| Spread::of(vec![value]));
            published.modes.iter().copied().zip(spreads).collect()
        };
        let grid = Grid {
            quantity: published.quantity,
            shows_spread: false,
            rows: published
                .rows
                .iter()
                .map(|(row, it)| (*row, cells(it)))
                .collect(),
        };
        Some((published, grid))
    }
}

impl Grid<'_> {
    fn modes(&self) -> BTreeSet<Mode> {
        self.rows
            .iter()
            .flat_map(|(_, cells)| cells.keys().copied())
            .collect()
    }

    /// Such as `2,259 ±12 (2.17×)`.
    fn cell(&self, cells: &Cells, mode: Mode) -> String {
        let Some(spread) = cells.get(&mode) else {
            return "-".into();
        };
        let mut text = number(spread.median);
        if self.shows_spread && spread.runs > 1 {
            let half = (spread.upper_quartile - spread.lower_quartile) / 2.0;
            text += &format!(" ±{}", number(half));
        }
        if let Some((_, base)) = cells.iter().find(|(it, _)| it.is_baseline())
            && !mode.is_baseline()
            && self.quantity.is_cost()
            && base.median > 0.0
        {
            text += &format!(" ({:.2}×)", spread.median / base.median);
        }
        text
    }
}

/// Whole from 100 up, and below that with up to two decimals.
pub(crate) fn number(value: f64) -> String {
    let scale = match value.abs() {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    let rounded = (value * scale).round() / scale;
    let sign = if rounded < 0.0 { "-" } else { "" };
    format!("{sign}{}", HumanFloatCount(rounded.abs()))
}

fn list(items: impl IntoIterator<Item: ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
