//! What a benchmark yields.

use std::collections::BTreeMap;
use std::ops::{Div, Sub};

use serde::{Deserialize, Serialize};

/// What a number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Quantity {
    /// Instructions retired, by host and guest together. Only the lab has this.
    Instructions,
    /// Cycles of the time-stamp counter.
    Cycles,
    /// Elapsed time.
    Nanoseconds,
    /// VM exits. Only the lab has this.
    Exits,
    /// MSR accesses that reached the hardware. Only the lab has this.
    MsrAccesses,
    /// Cycles, by a model that puts a price on the lab's counts.
    ModelledCycles,
    /// PMIs that the kernel handled.
    Pmis,
    /// Branches in a trace.
    Branches,
    /// A share of a whole, or an overhead.
    Percent,
}

impl Quantity {
    /// Its name in a table.
    pub fn label(self) -> &'static str {
        match self {
            Self::Instructions => "instructions",
            Self::Cycles => "cycles",
            Self::Nanoseconds => "nanoseconds",
            Self::Exits => "exits",
            Self::MsrAccesses => "MSR accesses",
            Self::ModelledCycles => "modelled cycles",
            Self::Pmis => "PMIs",
            Self::Branches => "branches",
            Self::Percent => "percent",
        }
    }

    /// Whether a clock gave it.
    pub fn is_timed(self) -> bool {
        matches!(self, Self::Cycles | Self::Nanoseconds)
    }

    /// Whether it measures a cost as a whole, so that a ratio between modes means something.
    pub fn is_cost(self) -> bool {
        self.is_timed() || matches!(self, Self::Instructions | Self::ModelledCycles)
    }
}

/// What one run took.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample(BTreeMap<Quantity, f64>);

impl Sample {
    /// Adds a quantity.
    #[must_use]
    pub fn with(mut self, quantity: Quantity, value: f64) -> Self {
        self.0.insert(quantity, value);
        self
    }

    /// What this took more than `base`, also as a percentage of its instructions, or else its cycles.
    #[must_use]
    pub fn over(&self, base: &Self) -> Self {
        let added = self.clone() - base;
        match added.0.iter().find(|(quantity, _)| quantity.is_cost()) {
            Some((quantity, cost)) => {
                let percent = 100.0 * cost / base.0[quantity];
                added.with(Quantity::Percent, percent)
            }
            None => added,
        }
    }

    /// The median of each quantity.
    pub fn median(samples: &[Self]) -> Self {
        let medians = spreads(samples).map(|(quantity, spread)| (quantity, spread.median));
        Self(medians.collect())
    }
}

/// Keeps the quantities that both have.
impl Sub<&Self> for Sample {
    type Output = Self;

    fn sub(self, other: &Self) -> Self {
        let less = |(quantity, value)| Some((quantity, value - other.0.get(&quantity)?));
        Self(self.0.into_iter().filter_map(less).collect())
    }
}

impl Div<u64> for Sample {
    type Output = Self;

    fn div(mut self, times: u64) -> Self {
        self.0.values_mut().for_each(|value| *value /= times as f64);
        self
    }
}

/// How a quantity varied over the runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Spread {
    pub runs: usize,
    pub min: f64,
    pub lower_quartile: f64,
    pub median: f64,
    pub upper_quartile: f64,
    pub max: f64,
}

impl Spread {
    /// Summarizes at least one value, to three decimals, which JSON gives back unchanged.
    pub fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let at = |percent| (percentile(&values, percent) * 1e3).round() / 1e3;
        Self {
            runs: values.len(),
            min: at(0),
            lower_quartile: at(25),
            median: at(50),
            upper_quartile: at(75),
            max: at(100),
        }
    }

    /// Whether the values are in order, and of a size that a measurement can have.
    pub fn is_plausible(&self) -> bool {
        const LIMIT: f64 = 1e15;
        let middle = [self.lower_quartile, self.median, self.upper_quartile];
        [[-LIMIT, self.min].as_slice(), &middle, &[self.max, LIMIT]]
            .concat()
            .is_sorted()
    }
}

/// The value of `sorted` that is nearest to that rank.
pub fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[((sorted.len() - 1) * percent + 50) / 100]
}

/// One row of one table, in one mode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    /// The table's title.
    pub table: String,
    /// The row's label.
    pub row: String,
    /// All that was measured of it.
    pub values: BTreeMap<Quantity, Spread>,
}

impl Figure {
    /// Summarizes the runs.
    pub fn new(table: &str, row: &str, runs: impl IntoIterator<Item = Sample>) -> Self {
        Self {
            table: table.into(),
            row: row.into(),
            values: spreads(&Vec::from_iter(runs)).collect(),
        }
    }

    /// The median of each quantity.
    pub fn median(&self) -> Sample {
        Sample(
            self.values
                .iter()
                .map(|(&quantity, spread)| (quantity, spread.median))
                .collect(),
        )
    }
}

fn spreads(samples: &[Sample]) -> impl Iterator<Item = (Quantity, Spread)> + use<> {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for (&quantity, &value) in samples.iter().flat_map(|sample| &sample.0) {
        values.entry(quantity).or_default().push(value);
    }
    values
        .into_iter()
        .map(|(quantity, values)| (quantity, Spread::of(values)))
}
