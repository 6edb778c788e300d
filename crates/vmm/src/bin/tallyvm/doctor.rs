//! `tallyvm doctor`.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tallyvm::pmu::nmi::host::{Finding, Verdict};
use tallyvm::pmu::{
    self, Counters, Filter, Mode, MsrGroups, Plan, Policy, Presence, Refusal, Request, Series,
};
use tallyvm::{Config, EmulatorFilter, Error, Result};

use crate::exit_code::FAILED;
use crate::guest_kernel::GuestKernel;
use crate::notify::notify;
use crate::remedy::{for_finding, with_flags};
use crate::streams::Blocking;

/// Each mode, with its name in the JSON report and its flag.
pub const MODES: [(Mode, &str, &str); 4] = [
    (Mode::Off, "none", "no PMU"),
    (Mode::Kvm, "pmu", "--pmu"),
    (Mode::Passthrough, "pmu-passthrough", "--pmu-passthrough"),
    (
        Mode::NmiPassthrough(Policy::Always),
        "nmi-passthrough",
        "--nmi-passthrough",
    ),
];

/// A setting that refines a mode.
struct Setting {
    /// Its name in the JSON report.
    name: &'static str,
    flag: &'static str,
    /// Puts it in a request.
    ask: fn(&mut Request),
    /// Refuses a plan that lacks it, although the request was met.
    check: fn(&Plan) -> Result<(), Refusal>,
}

const SETTINGS: [Setting; 7] = [
    Setting {
        name: "counters",
        flag: "--pmu-counters",
        ask: |request| request.counters.general = Some(2),
        check: |_| Ok(()),
    },
    Setting {
        name: "msrs",
        flag: "--pmu-msrs",
        ask: |request| request.msrs = Some(MsrGroups::NONE),
        check: |_| Ok(()),
    },
    Setting {
        name: "selectors",
        flag: "--pmu-msrs selectors",
        ask: |request| request.msrs.get_or_insert_default().selectors = true,
        check: |_| Ok(()),
    },
    Setting {
        name: "filter",
        flag: "--pmu-allow, --pmu-deny",
        ask: |request| request.filter = Some(Filter::Allow(Vec::new())),
        check: |_| Ok(()),
    },
    Setting {
        name: "lbr",
        flag: "--pmu-lbr",
        ask: |request| request.lbr = true,
        check: |_| Ok(()),
    },
    Setting {
        name: "lvtpc",
        flag: "--pmu-msrs lvtpc",
        ask: |request| request.msrs.get_or_insert_default().lvtpc = true,
        check: |_| Ok(()),
    },
    Setting {
        name: "topdown",
        flag: "stat --topdown",
        ask: |_| (),
        check: |plan| plan.has_topdown().then_some(()).ok_or(Refusal::NoTopdown),
    },
];

/// What does not depend on the PMU's mode, with its name in the JSON report, its flag and its trial.
type Feature = (&'static str, &'static str, fn() -> Result<()>);

const FEATURES: [Feature; 3] = [
    ("meter", "--meter", || {
        let mut request = Request::default();
        request.meter = true;
        tallyvm::probe(&request).map(drop)
    }),
    ("spin-boost", "--spin-boost", || {
        tallyvm::check_spin_boost("ipi,relaxed,deboost".parse()?)
    }),
    ("emulator-filter", "--emulator-filter", || {
        tallyvm::check_emulator_filter(EmulatorFilter::Enforce)
    }),
];

/// What no guest gets, with its name in the JSON report and what a user of perf will notice.
const UNSUPPORTED: [(&str, &str); 1] =
    [("pebs", "PEBS: precise events (:p), perf mem and perf c2c")];

pub struct Report {
    /// In the order of [`MODES`].
    pub modes: [Result<Plan>; MODES.len()],
    /// In the order of [`SETTINGS`].
    settings: [Offer; SETTINGS.len()],
    /// In the order of [`FEATURES`].
    features: [Result<()>; FEATURES.len()],
    pub counters: Option<Counters>,
    series: Option<Vec<(Series, Presence)>>,
    nmi: Option<Verdict>,
    kernel: Result<GuestKernel>,
    virtiofsd: Result<Virtiofsd>,
}

struct Virtiofsd {
    path: PathBuf,
    version: String,
}

/// The names of the modes in which a setting works, or why there is none.
type Offer = Result<Vec<&'static str>, String>;

impl Setting {
    fn offer(&self, modes: &[Result<Plan>]) -> Offer {
        let mut names = Vec::new();
        let mut problem = None;
        for (&(mode, name, _), outcome) in MODES.iter().zip(modes) {
            if mode == Mode::Off || outcome.is_err() {
                continue;
            }
            let mut request = Request::new(mode);
            (self.ask)(&mut request);
            let check = |plan| (self.check)(&plan).map_err(|refusal| Error::Pmu(refusal.into()));
            match tallyvm::probe(&request).and_then(check) {
                Ok(()) => names.push(name),
                // The last mode that works is the one that offers the most.
                Err(error) => problem = Some(with_flags(&error)),
            }
        }
        if names.is_empty() {
            return Err(problem.unwrap_or_else(|| "it needs one of the modes with a PMU".into()));
        }
        Ok(names)
    }
}

/// Returns the exit code, which is 0 whatever the report says.
pub fn report(as_json: bool) -> u8 {
    let report = Report::gather();
    let text = if as_json {
        format!("{:#}", report.json())
    } else {
        report.lines().join("\n")
    };
    let written = writeln!(Blocking::new(io::stdout()), "{text}");
    written.map_or_else(
        |cause| {
            notify(format!("cannot write the report: {cause}"));
            FAILED
        },
        |()| 0,
    )
}

/// The kernel that `run` would boot without `--kernel`, if its file is fit to boot.
fn guest_kernel() -> Result<GuestKernel> {
    let named = env::var_os("TALLYVM_KERNEL");
    let kernel = GuestKernel::find(named.as_deref().map(Path::new))?;
    match Config::builder(kernel.path()).build() {
        // That is for each run to set.
        Ok(_) | Err(Error::TooLittleMemory { .. }) => Ok(kernel),
        Err(problem) => Err(problem),
    }
}

fn virtiofsd() -> Result<Virtiofsd> {
    let path = tallyvm::find_virtiofsd()?;
    let version = tallyvm::check_virtiofsd(&path)?;
    Ok(Virtiofsd { path, version })
}

impl Report {
    pub fn gather() -> Self {
        let modes = MODES.map(|(mode, ..)| tallyvm::probe(&Request::new(mode)));
        Self {
            settings: SETTINGS.map(|setting| setting.offer(&modes)),
            modes,
            features: FEATURES.map(|(.., trial)| trial()),
            counters: tallyvm::guest_counters(),
            series: tallyvm::kernel_series(),
            nmi: tallyvm::nmi_verdict(),
            kernel: guest_kernel(),
            virtiofsd: virtiofsd(),
        }
    }

    pub fn json(&self) -> Value {
        let modes = MODES
            .iter()
            .zip(&self.modes)
            .map(|((_, name, _), outcome)| {
                let plan = outcome.as_ref().ok();
                let details = json!({
                    "available": plan.is_some(),
                    "backend": plan.map(|plan| plan.backend().to_string()),
                    "notice": plan.and_then(Plan::notice),
                    "problem": outcome.as_ref().err().map(with_flags),
                });
                (*name, details)
            });
        let settings = SETTINGS.iter().zip(&self.settings).map(|(setting, offer)| {
            let details = json!({
                "available": offer.is_ok(),
                "modes": offer.as_deref().unwrap_or_default(),
                "problem": offer.as_ref().err(),
            });
            (setting.name, details)
        });
        let features = FEATURES
            .iter()
            .zip(&self.features)
            .map(|((name, ..), outcome)| {
                let problem = outcome.as_ref().err().map(with_flags);
                (
                    *name,
                    json!({ "available": outcome.is_ok(), "problem": problem }),
                )
            });
        let kernel = self.kernel.as_ref().ok();
        let virtiofsd = self.virtiofsd.as_ref().ok();
        json!({
            "kernel": {
                "path": kernel.map(|it| it.path().to_string_lossy()),
                "source": kernel.map(|it| kernel_source(it).0),
                "problem": self.kernel.as_ref().err().map(with_flags),
            },
            "virtiofsd": {
                "path": virtiofsd.map(|it| it.path.to_string_lossy()),
                "version": virtiofsd.map(|it| &it.version),
                "problem": self.virtiofsd.as_ref().err().map(with_flags),
            },
            "modes": Value::from_iter(modes),
            "settings": Value::from_iter(settings),
            "features": Value::from_iter(features),
            "counters": self.counters.map(|c| json!({ "general": c.general, "fixed": c.fixed })),
            "series": self.series.as_deref().map(series_json),
            "nmi": self.nmi.as_ref().map(nmi_json),
            "unsupported": UNSUPPORTED.map(|(name, _)| name),
        })
    }

    fn lines(&self) -> Vec<String> {
        if let Err(problem) = &self.modes[0] {
            return vec![format!(
                "This host cannot run guests: {}",
                with_flags(problem)
            )];
        }
        let mut lines = vec!["Modes on this host:".into()];
        for ((mode, _, flag), outcome) in MODES.iter().zip(&self.modes) {
            let verdict = match outcome {
                Err(Error::Pmu(pmu::Error::Refused(Refusal::UnfitForNmis(_)))) => {
                    "no: see below".into()
                }
                Err(problem) => format!("no: {}", with_flags(problem)),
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
            lines.push("Settings of that PMU:".into());
            lines.extend(SETTINGS.iter().zip(&self.settings).map(setting_line));
        }
        lines.push("Other features:".into());
        lines.extend(FEATURES.iter().zip(&self.features).map(feature_line));
        lines.extend(self.series.as_deref().map(series_lines).unwrap_or_default());
        lines.extend(self.nmi.iter().flat_map(nmi_lines));
        lines.push(match &self.kernel {
            Ok(kernel) => {
                let path = kernel.path().display();
                format!("Guests boot {path}, {}.", kernel_source(kernel).1)
            }
            Err(problem) => format!("Guests have no kernel: {}", with_flags(problem)),
        });
        lines.push(match &self.virtiofsd {
            Ok(Virtiofsd { path, version }) => {
                format!(
                    "Shared directories use {}, version {version}.",
                    path.display()
                )
            }
            Err(problem) => format!("Directories cannot be shared: {}", with_flags(problem)),
        });
        lines.push("No guest gets:".into());
        lines.extend(UNSUPPORTED.map(|(_, description)| format!("  {description}")));
        if self.modes[1..].iter().any(Result::is_ok) {
            lines.push("`tallyvm doctor --verify` checks that these modes count correctly.".into());
        }
        lines
    }
}

/// Its name in the JSON report, and its description.
fn kernel_source(kernel: &GuestKernel) -> (&'static str, &'static str) {
    match kernel {
        GuestKernel::Named(_) => ("named", "which TALLYVM_KERNEL names"),
        GuestKernel::Small(_) => ("small", "the small guest kernel"),
        GuestKernel::Distribution(_) => (
            "distribution",
            "the distribution's kernel; `cargo lab install-guest-kernel`, in tallyvm's source, \
             builds one that starts sooner",
        ),
    }
}

fn setting_line((Setting { flag, .. }, offer): (&Setting, &Offer)) -> String {
    match offer {
        Ok(modes) => format!("  {flag:<25}yes, with --{}", modes.join(" or --")),
        Err(problem) => format!("  {flag:<25}no: {problem}"),
    }
}

fn feature_line(((_, flag, _), outcome): (&Feature, &Result<()>)) -> String {
    match outcome {
        Ok(()) => format!("  {flag:<19}yes"),
        Err(problem) => format!("  {flag:<19}no: {}", with_flags(problem)),
    }
}

fn series_json(series: &[(Series, Presence)]) -> Value {
    Value::from_iter(series.iter().map(|&(series, presence)| {
        let is_known = presence != Presence::Unknown;
        (
            series.name(),
            is_known.then_some(presence == Presence::Present),
        )
    }))
}

fn series_lines(series: &[(Series, Presence)]) -> Vec<String> {
    if series.iter().all(|&(_, it)| it == Presence::Absent) {
        return vec!["This kernel has no series of the tallyvm patches.".into()];
    }
    let mut lines = vec!["Series of the tallyvm patches in this kernel:".into()];
    for (wanted, label) in [
        (Presence::Present, "present"),
        (Presence::Absent, "missing"),
        (Presence::Unknown, "cannot tell"),
    ] {
        let matching = series.iter().filter(|&&(_, it)| it == wanted);
        let names = Vec::from_iter(matching.map(|(series, _)| series.name()));
        if !names.is_empty() {
            lines.push(format!("  {label:<13}{}", names.join(", ")));
        }
    }
    lines
}

fn nmi_json(verdict: &Verdict) -> Value {
    let finding =
        |f: &Finding| json!({ "name": f.name(), "cause": f.cause(), "remedy": for_finding(f) });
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
        lines.push(format!("    remedy: {}", for_finding(finding)));
    }
    lines
}
