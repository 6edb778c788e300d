//! The counts of some runs, as a table and as JSON.

use std::ffi::OsString;

use serde::Serialize;
use tallyvm::{Command, Count};

use super::platform::Platform;

pub const VERSION: u32 = 1;

/// As JSON it is also a baseline.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub command: Vec<String>,
    #[serde(flatten)]
    pub platform: Platform,
    pub runs: u32,
    /// That of the last run.
    pub exit_code: u8,
    pub events: Vec<Row>,
    /// `None` without a baseline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<Verdict>,
}

#[derive(Serialize)]
pub struct Verdict {
    pub passed: bool,
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Row {
    pub event: String,
    /// `None` if the event never had a counter.
    pub mean: Option<f64>,
    /// That of a sample, so it takes two runs.
    standard_deviation: Option<f64>,
    values: Vec<u64>,
    /// Whether the event had to take turns, and its values were scaled up.
    pub estimated: bool,
    /// A hardware event that is filtered, or that the processor lacks, reads as 0 without an error.
    pub counted_nothing: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<f64>,
    #[serde(skip)]
    is_hardware: bool,
    /// The sum of the squared distances from the mean.
    #[serde(skip)]
    squares: f64,
}

impl Report {
    pub fn new(command: &[OsString], events: &[String]) -> Self {
        let row = |event: &String| Row {
            event: event.clone(),
            is_hardware: Command::new("").events([event]).needs_pmu(),
            ..Row::default()
        };
        Self {
            version: VERSION,
            command: command
                .iter()
                .map(|it| it.to_string_lossy().into())
                .collect(),
            platform: Platform::default(),
            runs: 0,
            exit_code: 0,
            events: events.iter().map(row).collect(),
            gate: None,
        }
    }

    /// A run that was cancelled before it began has no counts.
    pub fn add(&mut self, exit_code: u8, counts: &[Count]) {
        self.exit_code = exit_code;
        self.runs += u32::from(!counts.is_empty());
        for (row, count) in self.events.iter_mut().zip(counts) {
            row.estimated |= !count.is_exact();
            if let Some(value) = count.estimate() {
                row.add(value);
            }
        }
    }

    pub fn row(&self, event: &str) -> Option<&Row> {
        self.events.iter().find(|row| row.event == event)
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn table(&self) -> String {
        let mut table = String::from("\n");
        if let code @ 1.. = self.exit_code {
            table += &format!("The last run ended with {code}, so its counts may be partial.\n");
        }
        if let runs @ 2.. = self.runs {
            table += &format!("The mean of {runs} runs, with one standard deviation:\n");
        }
        let width = self.events.iter().map(|row| row.event.len()).max();
        table.extend(self.events.iter().map(|row| row.line(width.unwrap_or(0))));
        table
    }
}

impl Row {
    /// By Welford's method, which large counts with a small spread do not upset.
    pub fn add(&mut self, value: u64) {
        self.values.push(value);
        let value = value as f64;
        let count = self.values.len() as f64;
        let old = self.mean.unwrap_or(0.0);
        let mean = *self.mean.insert(old + (value - old) / count);
        self.counted_nothing = self.is_hardware && mean == 0.0;
        self.squares += (value - old) * (value - mean);
        self.standard_deviation = (count > 1.0).then(|| (self.squares / (count - 1.0)).sqrt());
    }

    /// From the baseline, in percent.
    pub fn change(&self) -> Option<f64> {
        let mean = self.mean?;
        let baseline = self.baseline?;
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
        if let Some((change, baseline)) = self.change().zip(self.baseline)
            && !self.counted_nothing
        {
            line += &format!("  {change:+8.3}% from {}", with_commas(baseline));
        }
        if self.estimated {
            line += "  (estimated: it shared a counter)";
        }
        if self.counted_nothing {
            line += "  (counted nothing)";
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
