//! `tallyvm doctor`.

use std::io::{self, Write};

use serde_json::{Value, json};
use tallyvm::pmu::nmi::host::{Finding, Verdict};
use tallyvm::pmu::{self, Counters, Mode, Plan, Policy, Refusal, Request};
use tallyvm::{Error, Result};

use crate::{FAILED, describe, notify};

/// Each mode, with its name in the JSON report and its flag.
const MODES: [(Mode, &str, &str); 4] = [
    (Mode::Off, "none", "no PMU"),
    (Mode::Kvm, "pmu", "--pmu"),
    (Mode::Passthrough, "pmu-passthrough", "--pmu-passthrough"),
    (
        Mode::NmiPassthrough(Policy::Always),
        "nmi-passthrough",
        "--nmi-passthrough",
    ),
];

/// What no guest gets, with its name in the JSON report and what a user of perf will notice.
const UNSUPPORTED: [(&str, &str); 3] = [
    ("pebs", "PEBS: precise events (:p), perf mem and perf c2c"),
    ("top-down", "top-down metrics: perf stat --topdown"),
    ("lbr", "LBR: branch stacks (perf record -b or -j)"),
];

struct Report {
    /// In the order of [`MODES`].
    modes: [Result<Plan>; MODES.len()],
    counters: Option<Counters>,
    nmi: Option<Verdict>,
}

/// Returns the exit code, which is 0 whatever the report says.
pub fn report(as_json: bool) -> u8 {
    let report = Report {
        modes: MODES.map(|(mode, ..)| tallyvm::probe(&Request::new(mode))),
        counters: tallyvm::guest_counters(),
        nmi: tallyvm::nmi_verdict(),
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
                    "problem": outcome.as_ref().err().map(|problem| describe(problem)),
                });
                (*name, details)
            });
        json!({
            "modes": Value::from_iter(modes),
            "counters": self.counters.map(|c| json!({ "general": c.general, "fixed": c.fixed })),
            "nmi": self.nmi.as_ref().map(nmi_json),
            "unsupported": UNSUPPORTED.map(|(name, _)| name),
        })
    }

    fn lines(&self) -> Vec<String> {
        if let Err(problem) = &self.modes[0] {
            return vec![format!(
                "This host cannot run guests: {}",
                describe(problem)
            )];
        }
        let mut lines = vec!["Modes on this host:".into()];
        for ((mode, _, flag), outcome) in MODES.iter().zip(&self.modes) {
            let verdict = match outcome {
                Err(Error::Pmu(pmu::Error::Refused(Refusal::UnfitForNmis(_)))) => {
                    "no: see below".into()
                }
                Err(problem) => format!("no: {}", describe(problem)),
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
        lines.extend(self.nmi.iter().flat_map(nmi_lines));
        lines.push("No guest gets:".into());
        lines.extend(UNSUPPORTED.map(|(_, description)| format!("  {description}")));
        lines
    }
}

fn nmi_json(verdict: &Verdict) -> Value {
    let finding =
        |f: &Finding| json!({ "name": f.name(), "cause": f.cause(), "remedy": f.remedy() });
    json!({
        "fit": verdict.is_fit(),
        "cpus": Value::from_iter(verdict.cpus().iter()),
        "findings": Value::from_iter(verdict.findings().iter().map(finding)),
    })
}

fn nmi_lines(verdict: &Verdict) -> Vec<String> {
    if verdict.is_fit() {
        return vec![
            "This host is fit for NMI passthrough, which is for trusted guests only:".into(),
            "  its administrator allows it, and its kernel can replay the NMIs that it sends"
                .into(),
            format!(
                "  vCPUs stay on the CPUs that take no external NMIs: {}",
                verdict.cpus()
            ),
        ];
    }
    let mut lines = vec!["This host is not fit for NMI passthrough:".into()];
    for finding in verdict.findings() {
        lines.push(format!("  {}", finding.cause()));
        lines.push(format!("    remedy: {}", finding.remedy()));
    }
    lines
}
