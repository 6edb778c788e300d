//! The figures of the two monitors, side by side.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use tallyvm_guest_tests::pmu::meter::Reading;

use crate::figure::Spread;
use crate::report::{markdown, number};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    Instructions,
    Exits,
    Resident,
}

#[derive(Clone)]
pub struct Figure {
    unit: Unit,
    row: String,
    value: f64,
}

impl Figure {
    pub fn new(unit: Unit, row: &str, value: f64) -> Self {
        let row = row.into();
        Self { unit, row, value }
    }

    pub fn instructions(row: &str, spent: Reading) -> Self {
        Self::new(Unit::Instructions, row, spent.instructions as f64)
    }
}

/// The values of every run, Firecracker's first.
#[derive(Default)]
pub struct Table(BTreeMap<Unit, IndexMap<String, [Vec<f64>; 2]>>);

impl Table {
    pub fn add(&mut self, column: usize, figures: Vec<Figure>) {
        for Figure { unit, row, value } in figures {
            self.0.entry(unit).or_default().entry(row).or_default()[column].push(value);
        }
    }

    /// The medians and their ratios, as Markdown.
    pub fn text(self, [theirs, ours]: [String; 2]) -> String {
        let grid = |(unit, rows): (Unit, IndexMap<String, [Vec<f64>; 2]>)| {
            let title = match unit {
                Unit::Instructions => "simulated instructions",
                Unit::Exits => "simulated VM exits",
                Unit::Resident => "resident KiB",
            };
            let rows = rows.into_iter().map(|(row, runs)| {
                let [theirs, ours] = runs.map(|values| Spread::of(values).median);
                vec![
                    row,
                    number(theirs),
                    number(ours),
                    format!("{:.2}", ours / theirs),
                ]
            });
            markdown(
                [title, &theirs, &ours, "ratio"].map(String::from).into(),
                rows,
            ) + "\n"
        };
        Vec::from_iter(self.0.into_iter().map(grid)).join("\n")
    }
}
