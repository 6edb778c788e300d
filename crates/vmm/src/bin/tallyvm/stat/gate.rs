//! Holds a report to its baseline.

use serde_json::{Value, json};
use tallyvm::{Error, Result};

use super::baseline::Baseline;
use super::report::{Report, Verdict, with_commas};
use crate::args::Threshold;

const DEFAULT_PERCENT: f64 = 1.0;

pub struct Gate {
    baseline: Baseline,
    limits: Vec<Limit>,
}

struct Limit {
    event: String,
    /// How much it may grow.
    percent: f64,
}

impl Gate {
    /// A threshold that names no event is for the first.
    pub fn new(baseline: Baseline, events: &[String], thresholds: &[Threshold]) -> Result<Self> {
        let default = [Threshold {
            event: None,
            percent: DEFAULT_PERCENT,
        }];
        let thresholds = if thresholds.is_empty() {
            &default
        } else {
            thresholds
        };
        let mut limits = Vec::new();
        for threshold in thresholds {
            let event = threshold.event.as_ref().or(events.first());
            let event = event.cloned().unwrap_or_default();
            let lack = match baseline.row(&event).and_then(|row| row.mean) {
                _ if !events.contains(&event) => "is not counted; add it with --event",
                Some(0.0..) => {
                    let percent = threshold.percent;
                    limits.push(Limit { event, percent });
                    continue;
                }
                _ => "has no count in the baseline; make a new one with --save",
            };
            return Err(Error::Config(format!(
                "the event {event:?} has a threshold, but {lack}"
            )));
        }
        Ok(Self { baseline, limits })
    }

    /// Puts the baseline's counts and the verdict in `report`.
    pub fn judge(&self, report: &mut Report) {
        let mut failures = Vec::new();
        if report.exit_code == 0 {
            for row in &mut report.events {
                row.baseline = self.baseline.row(&row.event).and_then(|it| it.mean);
            }
            failures.extend(self.limits.iter().filter_map(|it| it.failure(report)));
        } else {
            failures.push("the program did not succeed, so its counts are not compared".into());
        }
        report.gate = Some(Verdict {
            passed: failures.is_empty(),
            failures,
            warnings: self.warnings(report),
        });
    }

    /// Why the comparison may not mean what it seems to.
    fn warnings(&self, report: &Report) -> Vec<String> {
        let baseline = &self.baseline;
        let platform = &report.platform;
        let mut warnings = Vec::new();
        for (what, then, now) in [
            ("command", &baseline.command, json!(report.command)),
            ("processor", &baseline.processor, json!(platform.processor)),
            ("guest kernel", &baseline.kernel, json!(platform.kernel)),
        ] {
            // An older baseline does not say.
            if !then.is_null() && !now.is_null() && *then != now {
                warnings.push(format!(
                    "the baseline is of another {what}, {}, and this is {}; make a new one with \
                     --save if that changes the counts",
                    printable(then),
                    printable(&now)
                ));
            }
        }
        for Limit { event, .. } in &self.limits {
            if baseline.row(event).is_some_and(|it| it.estimated == true)
                || report.row(event).is_some_and(|it| it.estimated)
            {
                warnings.push(format!(
                    "{event} is compared by an estimate, as it shared a counter; count fewer events"
                ));
            }
        }
        warnings
    }
}

impl Limit {
    fn failure(&self, report: &Report) -> Option<String> {
        let Self { event, percent } = self;
        let row = report.row(event)?;
        if row.counted_nothing {
            return Some(format!(
                "{event} counted nothing, so it cannot be compared; check that the processor has \
                 it, and that --pmu-allow or --pmu-deny lets it count"
            ));
        }
        match (row.change(), row.baseline, row.mean) {
            (Some(change), ..) if change <= *percent => None,
            (Some(change), Some(before), Some(now)) => Some(format!(
                "{event} has grown by {change:.3}%, from {} to {}; its threshold is {percent}%",
                with_commas(before),
                with_commas(now)
            )),
            _ => Some(format!("{event} never had a counter; count fewer events")),
        }
    }
}

/// JSON leaves some control characters as they are.
fn printable(value: &Value) -> String {
    format!("{:.500}", value.to_string().replace(char::is_control, ""))
}

#[cfg(test)]
mod tests {
    use super::super::baseline;
    use super::*;

    const FORMAT_1: &str = include_str!("../../../../tests/formats/baseline-1.json");

    fn report_of(event: &str, value: u64) -> Report {
        let command = baseline::parse(FORMAT_1.as_bytes()).unwrap().command;
        let command: Vec<String> = serde_json::from_value(command).unwrap();
        let command = Vec::from_iter(command.into_iter().map(Into::into));
        let mut report = Report::new(&command, &[event.into()]);
        report.events[0].add(value);
        report
    }

    fn verdict(baseline: &str, mut report: Report, percent: f64) -> Verdict {
        let baseline = baseline::parse(baseline.as_bytes()).unwrap();
        let threshold = Threshold {
            event: None,
            percent,
        };
        let gate = Gate::new(baseline, &[report.events[0].event.clone()], &[threshold]);
        gate.unwrap().judge(&mut report);
        report.gate.unwrap()
    }

    #[test]
    fn only_growth_past_the_threshold_fails() {
        let judge = |count, percent| verdict(FORMAT_1, report_of("instructions:u", count), percent);
        assert!(judge(1, 0.0).passed && judge(1_010_000, 1.0).passed);
        assert!(judge(1, 0.0).warnings.is_empty());
        assert_eq!(
            judge(1_010_010, 1.0).failures,
            [
                "instructions:u has grown by 1.001%, from 1,000,000 to 1,010,010; its threshold is 1%"
            ]
        );
    }

    #[test]
    fn a_hardware_event_that_counted_nothing_fails_even_against_nothing() {
        for (event, baseline, passes) in [
            ("instructions", 1000, false),
            ("instructions", 0, false),
            ("major-faults", 0, true),
        ] {
            let baseline = report_of(event, baseline).json();
            assert_eq!(verdict(&baseline, report_of(event, 0), 1.0).passed, passes);
        }
    }

    #[test]
    fn a_program_that_failed_does_not_pass() {
        let mut report = report_of("instructions:u", 1);
        report.exit_code = 1;
        assert!(!verdict(FORMAT_1, report, 1.0).passed);
    }

    #[test]
    fn a_baseline_from_elsewhere_or_an_estimate_gets_a_warning() {
        let here = || {
            let mut report = report_of("cycles", 1);
            report.platform.processor = Some("one".into());
            report.platform.kernel = Some("one".into());
            report
        };
        type Change = fn(&mut Report);
        let changes: [(Change, &str); 4] = [
            (|it| it.command.push("more".into()), "another command"),
            (
                |it| it.platform.processor = Some("two".into()),
                "another processor",
            ),
            (
                |it| it.platform.kernel = Some("\u{9b}two".into()),
                "another guest kernel, \"two\"",
            ),
            (|it| it.events[0].estimated = true, "by an estimate"),
        ];
        for (change, words) in changes {
            let mut baseline = here();
            change(&mut baseline);
            let verdict = verdict(&baseline.json(), here(), 1.0);
            assert!(verdict.passed && verdict.warnings.len() == 1, "{words}");
            assert!(verdict.warnings[0].contains(words), "{words}");
        }
    }
}
