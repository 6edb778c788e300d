//! `tallyvm doctor`.

use std::io::{self, Write};

use serde_json::{Value, json};
use tallyvm::pmu::{Counters, Mode, Plan, Request};

use crate::{FAILED, describe, notify};

/// Each mode, with its name in the JSON report and its flag.
const MODES: [(Mode, &str, &str); 3] = [
    (Mode::Off, "none", "no PMU"),
    (Mode::Kvm, "pmu", "--pmu"),
    (Mode::Passthrough, "pmu-passthrough", "--pmu-passthrough"),
];

/// What no guest gets, with its name in the JSON report and what a user of perf will notice.
const UNSUPPORTED: [(&str, &str); 3] = [
    ("pebs", "PEBS: precise events (:p), perf mem and perf c2c"),
    ("top-down", "top-down metrics: perf stat --topdown"),
    ("lbr", "LBR: branch stacks (perf record -b or -j)"),
];

struct Report {
    /// In the order of [`MODES`].
    modes: [Result<Plan, String>; 3],
    counters: Option<Counters>,
}

/// Returns the exit code, which is 0 whatever the report says.
pub fn report(as_json: bool) -> u8 {
    let report = Report {
        modes: MODES
            .map(|(mode, ..)| tallyvm::probe(&Request::new(mode)).map_err(|e| describe(&e))),
        counters: tallyvm::guest_counters(),
    };
    let text = if as_json {
        format!("{:#}", report.json())
    } else {
        report.lines().join("\n")
    };
    let written = writeln!(io::stdout(), "{text}");
    written.map_or_else(
        |cause| {
            notify(format!("cannot write the report: {cause}"));
            FAILED
        },
        |()| 0,
    )
}

impl Report {
    fn json(&self) -> Value {
        let modes = MODES
            .iter()
            .zip(&self.modes)
            .map(|((_, name, _), outcome)| {
                let plan = outcome.as_ref().ok();
                let details = json!({
                    "available": plan.is_some(),
                    "backend": plan.map(|plan| plan.backend().to_string()),
                    "notice": plan.and_then(Plan::notice),
                    "problem": outcome.as_ref().err(),
                });
                (*name, details)
            });
        json!({
            "modes": Value::from_iter(modes),
            "counters": self.counters.map(|c| json!({ "general": c.general, "fixed": c.fixed })),
            "unsupported": UNSUPPORTED.map(|(name, _)| name),
        })
    }

    fn lines(&self) -> Vec<String> {
        if let Err(problem) = &self.modes[0] {
            return vec![format!("This host cannot run guests: {problem}")];
        }
        let mut lines = vec!["Modes on this host:".into()];
        for ((mode, _, flag), outcome) in MODES.iter().zip(&self.modes) {
            let verdict = match outcome {
                Err(problem) => format!("no: {problem}"),
                Ok(_) if *mode == Mode::Off => "yes".into(),
                Ok(plan) => match plan.notice() {
                    Some(notice) => format!("yes ({}), but {notice}", plan.backend()),
                    None => format!("yes ({})", plan.backend()),
                },
            };
            lines.push(format!("  {flag:<19}{verdict}"));
        }
        if let Some(Counters { general, fixed, .. }) = self.counters {
            lines.push(format!(
                "A guest with a PMU gets {general} general and {fixed} fixed counters."
            ));
        }
        lines.push("No guest gets:".into());
        lines.extend(UNSUPPORTED.map(|(_, description)| format!("  {description}")));
        lines
    }
}
