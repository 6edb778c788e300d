//! A saved report, and the counts that may not grow from it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use tallyvm::{Error, Result};

use super::report::{Report, VERSION, with_commas};
use crate::args::Threshold;

const MAX_SIZE: usize = 16 << 20;
const DEFAULT_PERCENT: f64 = 1.0;

/// An event, and by how many percent it may grow.
pub type Limit = (String, f64);

pub fn read(path: &Path) -> Result<Report> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes)))
        .map_err(|cause| cause.to_string())
        .and_then(|_| parse(&bytes))
        .map_err(|problem| {
            Error::Config(format!(
                "cannot read the baseline {}: {problem}; make one with --save",
                path.display()
            ))
        })
}

fn parse(bytes: &[u8]) -> Result<Report, String> {
    if bytes.len() > MAX_SIZE {
        return Err(format!("it is larger than {} MiB", MAX_SIZE >> 20));
    }
    let text = tallyvm_api::decode(bytes).map_err(|fault| fault.to_string())?;
    let value: serde_json::Value = serde_json::from_str(&text).map_err(|it| it.to_string())?;
    match value["version"].as_u64() {
        Some(version) if version > VERSION.into() => Err(format!(
            "its format has version {version}, which needs a newer tallyvm"
        )),
        _ => serde_json::from_str(&text).map_err(|it| it.to_string()),
    }
}

/// A threshold that names no event is for the first.
pub fn limits(baseline: &Report, events: &[String], given: &[Threshold]) -> Result<Vec<Limit>> {
    let default = [Threshold {
        event: None,
        percent: DEFAULT_PERCENT,
    }];
    let limit = |threshold: &Threshold| {
        let event = threshold
            .event
            .as_ref()
            .or(events.first())
            .cloned()
            .unwrap_or_default();
        let lacking = match baseline.row(&event).and_then(|row| row.mean) {
            _ if !events.contains(&event) => "is not counted; add it with --event",
            Some(0.0..) => return Ok((event, threshold.percent)),
            _ => "has no count in the baseline; make a new one with --save",
        };
        Err(Error::Config(format!(
            "the event {event:?} has a threshold, but {lacking}"
        )))
    };
    (if given.is_empty() { &default } else { given })
        .iter()
        .map(limit)
        .collect()
}

/// A message for each limit that is not kept.
pub fn regressions(report: &Report, limits: &[Limit]) -> Vec<String> {
    let judge = |(event, percent): &Limit| {
        let row = report.row(event)?;
        match row.change().zip(row.baseline.zip(row.mean)) {
            Some((change, _)) if change <= *percent => None,
            Some((change, (before, now))) => Some(format!(
                "{event} has grown by {change:.3}%, from {} to {}; its threshold is {percent}%",
                with_commas(before),
                with_commas(now)
            )),
            None => Some(format!("{event} never had a counter; count fewer events")),
        }
    };
    limits.iter().filter_map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("../../../../tests/formats/baseline-1.json");

    fn verdict(mean: u32, percent: f64) -> Vec<String> {
        let baseline = parse(FORMAT_1.as_bytes()).unwrap();
        let now = format!(
            r#"{{"version": 1, "events": [{{"event": "instructions:u", "mean": {mean}}}]}}"#
        );
        let mut report = parse(now.as_bytes()).unwrap();
        report.compare(&baseline);
        let threshold = Threshold {
            event: None,
            percent,
        };
        let limits = limits(&baseline, &["instructions:u".into()], &[threshold]);
        regressions(&report, &limits.unwrap())
    }

    #[test]
    fn only_growth_past_the_threshold_fails() {
        assert!(verdict(1, 0.0).is_empty() && verdict(1_010_000, 1.0).is_empty());
        assert_eq!(
            verdict(1_010_010, 1.0),
            [
                "instructions:u has grown by 1.001%, from 1,000,000 to 1,010,010; its threshold is 1%"
            ]
        );
    }

    #[test]
    fn a_baseline_saved_on_windows_is_read_and_others_are_explained() {
        let windows = format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n"));
        assert_eq!(parse(windows.as_bytes()).unwrap().events.len(), 2);
        for (text, words) in [
            (r#"{"version": 2, "rows": 1}"#, "newer tallyvm"),
            (r#"{"version": 1}"#, "missing field `events`"),
            (&FORMAT_1[..40], "EOF"),
            (&"[".repeat(1000), "recursion limit"),
        ] {
            let problem = parse(text.as_bytes()).err().unwrap();
            assert!(problem.contains(words), "{problem}");
        }
    }
}
