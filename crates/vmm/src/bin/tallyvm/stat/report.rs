//! The counts of some runs, as a table and as JSON.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use tallyvm::Count;

pub const VERSION: u32 = 1;

/// As JSON it is also a baseline, of which only `version` and each event's `mean` are read.
#[derive(Deserialize, Serialize)]
pub struct Report {
    version: u32,
    #[serde(skip_deserializing)]
    command: Vec<String>,
    #[serde(skip_deserializing)]
    runs: u32,
    pub events: Vec<Row>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Row {
    pub event: String,
    /// `None` if the event never had a counter.
    pub mean: Option<f64>,
    /// That of a sample, so it takes two runs.
    #[serde(skip_deserializing)]
    standard_deviation: Option<f64>,
    #[serde(skip_deserializing)]
    values: Vec<u64>,
    /// Whether the event had to take turns, and its values were scaled up.
    #[serde(skip_deserializing)]
    estimated: bool,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<f64>,
    /// The sum of the squared distances from the mean.
    #[serde(skip)]
    squares: f64,
}

impl Report {
    pub fn new(command: &[OsString], events: &[String]) -> Self {
        let row = |event: &String| Row {
            event: event.clone(),
            ..Row::default()
        };
        Self {
            version: VERSION,
            command: command
                .iter()
                .map(|it| it.to_string_lossy().into())
                .collect(),
            runs: 0,
            events: events.iter().map(row).collect(),
        }
    }

    pub fn add(&mut self, counts: &[Count]) {
        self.runs += 1;
        for (row, count) in self.events.iter_mut().zip(counts) {
            row.estimated |= !count.is_exact();
            count
                .estimate()
                .into_iter()
                .for_each(|value| row.add(value));
        }
    }

    pub fn row(&self, event: &str) -> Option<&Row> {
        self.events.iter().find(|row| row.event == event)
    }

    pub fn compare(&mut self, baseline: &Self) {
        for row in &mut self.events {
            row.baseline = baseline.row(&row.event).and_then(|it| it.mean);
        }
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn table(&self) -> String {
        let width = self.events.iter().map(|row| row.event.len()).max();
        let lines = self.events.iter().map(|row| row.line(width.unwrap_or(0)));
        let heading = match self.runs {
            1 => String::new(),
            runs => format!("The mean of {runs} runs, with one standard deviation:\n"),
        };
        format!("\n{heading}{}", String::from_iter(lines))
    }
}

impl Row {
    /// By Welford's method, which large counts with a small spread do not upset.
    fn add(&mut self, value: u64) {
        self.values.push(value);
        let (value, count, old) = (
            value as f64,
            self.values.len() as f64,
            self.mean.unwrap_or(0.0),
        );
        let mean = *self.mean.insert(old + (value - old) / count);
        self.squares += (value - old) * (value - mean);
        self.standard_deviation = (count > 1.0).then(|| (self.squares / (count - 1.0)).sqrt());
    }

    /// From the baseline, in percent.
    pub fn change(&self) -> Option<f64> {
        let (mean, baseline) = (self.mean?, self.baseline?);
        Some(if mean == baseline {
            0.0
        } else {
            100.0 * (mean - baseline) / baseline
        })
    }

    fn line(&self, width: usize) -> String {
        let count = self.mean.map_or("not counted".into(), with_commas);
        let unit = if self.event.contains("-clock") {
            "ns"
        } else {
            ""
        };
        let mut line = format!("{count:>18} {unit:2} {:width$}", self.event);
        if let Some((deviation, mean)) = self.standard_deviation.zip(self.mean) {
            line += &format!(
                "  ±{:7.3}%",
                100.0 * deviation / mean.max(f64::MIN_POSITIVE)
            );
        }
        if let Some((change, baseline)) = self.change().zip(self.baseline) {
            line += &format!("  {change:+8.3}% from {}", with_commas(baseline));
        }
        if self.estimated {
            line += "  (estimated: it shared a counter)";
        }
        format!("{}\n", line.trim_end())
    }
}

pub fn with_commas(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups = Vec::from_iter(
        digits
            .as_bytes()
            .rchunks(3)
            .rev()
            .map(String::from_utf8_lossy),
    );
    groups.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spread_of_large_counts_is_exact() {
        let mut row = Row {
            event: "cycles".into(),
            baseline: Some(8e11),
            ..Row::default()
        };
        [1, 3, 5]
            .into_iter()
            .for_each(|more| row.add(999_999_999_997 + more));
        assert_eq!((row.mean, row.standard_deviation), (Some(1e12), Some(2.0)));
        assert_eq!(
            row.line(6).trim(),
            "1,000,000,000,000    cycles  ±  0.000%   +25.000% from 800,000,000,000"
        );
    }
}
