//! The result file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::figure::Figure;
use crate::mode::Mode;

/// The format's version. New keys leave it alone.
pub const VERSION: u64 = 1;
const MAX_MIB: u64 = 4;
const MAX_BOOTS: usize = 64;

/// All that was measured on one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// [`VERSION`].
    pub version: u64,
    /// The machine is the lab's.
    pub simulated: bool,
    /// What stays the same from one boot to the next.
    pub machine: Machine,
    /// The oldest first.
    pub boots: Vec<Boot>,
}

/// A host's identity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    /// Its host name.
    pub name: String,
    /// The processor's brand.
    pub processor: String,
    /// A digest of `/etc/machine-id`, which tells apart hosts of one name.
    pub id: String,
}

/// One run of the benchmarks on one boot of a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Boot {
    /// When it ran, in UTC and by RFC 3339.
    pub date: String,
    /// The host kernel's release.
    pub kernel: String,
    /// KVM offered PMU passthrough.
    pub patched: bool,
    /// The version of tallyvm.
    pub tallyvm: String,
    /// The CPU that the work was pinned to.
    pub cpu: usize,
    /// The test suite, if it ran too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tests: Option<Tests>,
    /// In the order of running.
    pub measurements: Vec<Measurement>,
}

/// A run of the test suite.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tests {
    /// All of them did.
    pub passed: bool,
    /// The lines that `cargo test` printed, cut short if they were many or long.
    pub output: Vec<String>,
}

/// One benchmark in one mode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// The benchmark's name.
    pub benchmark: String,
    /// Where it ran.
    pub mode: Mode,
    /// What came of it.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// What came of a measurement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It ran.
    Figures(Vec<Figure>),
    /// The host is not set up for it: the cause and the remedy.
    Unavailable(String),
    /// It should have run, and gave this error.
    Failed(String),
}

/// The present, for [`Boot::date`].
pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

impl Results {
    /// Reads a result file, which may be anybody's.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut json = Vec::new();
            let limit = MAX_MIB << 20;
            let size = File::open(path)?.take(limit + 1).read_to_end(&mut json)?;
            ensure!(
                size as u64 <= limit,
                "it is over {MAX_MIB} MiB, which no result file is"
            );
            Self::from_json(&json)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Parses and checks a result file's content.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        const OTHER_FILE: &str = "it is not a JSON file that `cargo bench` wrote";
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let Header { version } = serde_json::from_slice(json).context(OTHER_FILE)?;
        ensure!(
            version == VERSION,
            "its format is version {version}, and this is version {VERSION}; use the release that wrote it"
        );
        let results: Self = serde_json::from_slice(json).context(OTHER_FILE)?;
        results.check_size()?;
        for (_, measurement) in results.measurements() {
            if let Outcome::Figures(figures) = &measurement.outcome {
                let mut spreads = figures.iter().flat_map(|figure| figure.values.values());
                ensure!(
                    spreads.all(|spread| spread.is_plausible()),
                    "a figure of {} is out of order or out of range; measure again",
                    measurement.benchmark
                );
            }
        }
        Ok(results)
    }

    /// A result file's content.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    /// Adds the other boots of the same machine.
    pub fn merge(mut self, other: Self) -> Result<Self> {
        ensure!(
            self.simulated == other.simulated,
            "simulated results do not mix with real ones; keep them in separate reports"
        );
        let describe = |it: &Machine| format!("{} ({}, id {})", it.name, it.processor, it.id);
        ensure!(
            self.machine == other.machine,
            "the results are from different machines, {} and {}; merge only the boots of one",
            describe(&self.machine),
            describe(&other.machine)
        );
        for boot in other.boots {
            if !self.boots.contains(&boot) {
                self.boots.push(boot);
            }
        }
        self.boots.sort_by(|a, b| a.date.cmp(&b.date));
        self.check_size()?;
        Ok(self)
    }

    fn check_size(&self) -> Result<()> {
        ensure!(
            self.boots.len() <= MAX_BOOTS,
            "there are over {MAX_BOOTS} boots; merge fewer files"
        );
        ensure!(
            self.to_json().len() as u64 <= MAX_MIB << 20,
            "the results are over {MAX_MIB} MiB; merge fewer files"
        );
        Ok(())
    }

    /// The measurement to show for each benchmark and mode: the latest that has figures. For
    /// upstream's mediated vPMU, one from a kernel without our patches comes first.
    pub fn chosen(&self) -> Vec<(&Boot, &Measurement)> {
        let rank = |(boot, measurement): &(&Boot, &Measurement)| match measurement.outcome {
            Outcome::Unavailable(_) => 0,
            Outcome::Failed(_) => 1,
            Outcome::Figures(_) if measurement.mode == Mode::Mediated && boot.patched => 2,
            Outcome::Figures(_) => 3,
        };
        let mut chosen = BTreeMap::new();
        for candidate in self.measurements() {
            let key = (&candidate.1.benchmark, candidate.1.mode);
            let best = chosen.entry(key).or_insert(candidate);
            if rank(&candidate) >= rank(best) {
                *best = candidate;
            }
        }
        chosen.into_values().collect()
    }

    /// Every measurement, the oldest first.
    pub fn measurements(&self) -> impl Iterator<Item = (&Boot, &Measurement)> {
        self.boots
            .iter()
            .flat_map(|boot| boot.measurements.iter().map(move |it| (boot, it)))
    }
}
