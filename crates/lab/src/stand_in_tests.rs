//! `cargo lab debug-tests` and `filter-tests`: the guest tests, with another host in place of theirs.

use std::fs;

use anyhow::{Context, Result};

use crate::checkout::{cargo, checkout, run_visibly};
use crate::distro_tests::ON_THE_DISTRO_HOST;
use crate::progress::progress;
use crate::{Lab, StandIn, Variant};

/// What means nothing with a stand-in. Each name comes with the reason.
struct LeftOut {
    programs: &'static [(&'static str, &'static str)],
    tests: &'static [(&'static str, &'static str)],
}

const NOT_FOR_DEBUG: LeftOut = LeftOut {
    programs: &[("cost", "the checks add instructions")],
    tests: &[
        (
            "a_pmi_that_outlasts_the_vcpus_turn_needs_waiting_for",
            "with the checks, leaving the CPU takes longer than its skid",
        ),
        (
            "it_adds_at_most_three_percent",
            "the checks add instructions",
        ),
    ],
};

const NEEDS_AMD: &str = "it needs a processor without a PMU";
const NEEDS_STOCK: &str = "it needs a kernel without the patches";
const NOT_FOR_FILTER: LeftOut = LeftOut {
    programs: &[
        ("cost", "it compares hosts"),
        ("harness", "it tests the hosts themselves"),
    ],
    tests: &[
        (
            "emulator_filter::",
            "they choose the mode, and cause refusals",
        ),
        (
            "a_server_can_be_profiled_and_counted",
            "it spins for seconds, which only QEMU can afford",
        ),
        ("without_a_pmu_lists", NEEDS_AMD),
        ("without_a_pmu_without_permission", NEEDS_AMD),
        ("without_a_pmu_does_not_pass", NEEDS_AMD),
        ("the_mediated_vpmu_stands_in", NEEDS_STOCK),
        ("the_mediated_vpmu_does_not_stand_in", NEEDS_STOCK),
        ("the_nmi_watchdog_is_named", NEEDS_STOCK),
        ("says_what_perf_cannot_do", NEEDS_STOCK),
        ("whose_host_cannot_restore_passthrough", NEEDS_STOCK),
        ("a_host_without_the_series_names_it", NEEDS_STOCK),
        ("its_report_names_no_secret", NEEDS_STOCK),
    ],
};

impl Lab {
    /// Runs the test programs in `guest-tests/tests/` with [`StandIn::Debug`], each with `arguments`.
    pub fn run_debug_tests(&self, arguments: &[String]) -> Result<()> {
        self.kernel(Variant::Debug)?;
        progress("leaving out the modules: tests that ask for them get KVM built in");
        let arguments = [&["--include-ignored".into()], arguments].concat();
        self.run_guest_tests(StandIn::Debug, &NOT_FOR_DEBUG, &arguments)
            .context("tests failed with the debug host")
    }

    /// The same with [`StandIn::Filtering`], on which a refusal is a warning that fails its test.
    pub fn run_filter_tests(&self, arguments: &[String]) -> Result<()> {
        self.kernel(Variant::Switchable)?;
        self.run_guest_tests(StandIn::Filtering, &NOT_FOR_FILTER, arguments)
            .context("tests failed with the emulator filter")
    }

    fn run_guest_tests(
        &self,
        stand_in: StandIn,
        left_out: &LeftOut,
        arguments: &[String],
    ) -> Result<()> {
        let mut cargo = cargo();
        cargo.args(["test", "--package=tallyvm-guest-tests", "--no-fail-fast"]);
        for entry in fs::read_dir(checkout().join("guest-tests/tests"))? {
            let path = entry?.path();
            let is_program =
                path.extension().is_some_and(|end| end == "rs") || path.join("main.rs").exists();
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            match left_out
                .programs
                .iter()
                .find(|(program, _)| *program == name)
            {
                Some((_, reason)) => progress(format_args!("leaving out {name}: {reason}")),
                None if is_program => _ = cargo.arg(format!("--test={name}")),
                None => {}
            }
        }
        cargo.args(["--", "--skip", ON_THE_DISTRO_HOST]);
        for (test, reason) in left_out.tests {
            progress(format_args!("leaving out {test}: {reason}"));
            cargo.args(["--skip", test]);
        }
        cargo
            .args(arguments)
            .envs(self.settings.environment()?)
            .env(StandIn::VARIABLE, stand_in.name());
        run_visibly(&mut cargo)
    }
}
