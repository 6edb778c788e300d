//! Running tests on another host than the one that they ask for.

use std::fs::File;
use std::io::Write;
use std::{env, thread};

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::{HostKind, Observation};

/// The variable that stops every test before its first boot. Those whose host the stand-in replaces add
/// their names to the file that it names.
pub const SURVEY: &str = "TALLYVM_LAB_SURVEY";

/// A host that takes the place of others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum StandIn {
    /// The debug host, for the patched, switchable and modules hosts
    Debug,
    /// The distro host, for the patched and modules hosts
    Distro,
    /// The same with `--observe every-cpu`
    DistroObservingEveryCpu,
    /// The same with `--observe first-cpu`
    DistroObservingFirstCpu,
    /// The switchable host with the emulator filter enforced in every VM, for all but the special ones
    Filtering,
}

impl StandIn {
    /// The environment variable that names it to a test program.
    pub(crate) const VARIABLE: &str = "TALLYVM_LAB_STAND_IN";

    pub(crate) fn name(self) -> String {
        let value = self.to_possible_value().expect("none is skipped");
        value.get_name().to_owned()
    }

    /// Whether it has all that a test may expect of `host`.
    pub fn replaces(self, host: HostKind) -> bool {
        use HostKind::{Amd, Debug, Distro, Emulated, Mediated, Modules, Patched, Switchable};
        match self {
            Self::Filtering => [Amd, Emulated, Mediated, Patched, Switchable].contains(&host),
            Self::Debug => [Patched, Switchable, Modules, Debug].contains(&host),
            _ => [Patched, Modules, Distro].contains(&host),
        }
    }

    /// The kernel arguments that it needs in order to take the place of `host`.
    pub(crate) fn host_args(self, host: HostKind) -> &'static str {
        match (self, host) {
            (Self::Filtering, HostKind::Amd) => " kvm.force_emulator_filter=1 kvm.enable_pmu=0",
            (Self::Filtering, HostKind::Emulated) => {
                " kvm.force_emulator_filter=1 kvm_intel.enable_mediated_pmu=0"
            }
            (Self::Filtering, _) => " kvm.force_emulator_filter=1",
            _ => "",
        }
    }

    /// The host, what observes it, and how many times its deadline a run gets there.
    pub(crate) fn host(self) -> (HostKind, Option<Observation>, u32) {
        match self {
            Self::Filtering => (HostKind::Switchable, None, 3),
            Self::Debug => (HostKind::Debug, None, 5),
            Self::Distro => (HostKind::Distro, None, 3),
            Self::DistroObservingEveryCpu => (HostKind::Distro, Some(Observation::EveryCpu), 10),
            Self::DistroObservingFirstCpu => (HostKind::Distro, Some(Observation::FirstCpu), 10),
        }
    }

    /// Under [`SURVEY`], answers for the test that asks for `host`, and fails.
    pub(crate) fn answer_survey(self, host: HostKind) -> Result<()> {
        let Some(survey) = env::var_os(SURVEY) else {
            return Ok(());
        };
        if let Some(test) = thread::current().name().filter(|_| self.replaces(host)) {
            let mut survey = File::options().append(true).open(survey)?;
            survey.write_all(format!("{test}\n").as_bytes())?;
        }
        bail!("{SURVEY} is set, so no host boots")
    }
}
