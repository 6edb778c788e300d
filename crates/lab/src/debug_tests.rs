//! `cargo lab debug-tests`: the guest tests, with the debug host in place of each that has the series.

use std::env;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::checkout::checkout;
use crate::progress::progress;
use crate::tool::Tool;
use crate::{Lab, Variant};

/// The test programs that mean nothing on the debug host, and why.
const LEFT_OUT: [(&str, &str); 1] = [("cost", "the checks add instructions")];
/// The same for single tests.
const SKIPPED: [(&str, &str); 1] = [(
    "a_pmi_that_outlasts_the_vcpus_turn_needs_waiting_for",
    "with the checks, leaving the CPU takes longer than its skid",
)];

impl Lab {
    /// Runs the test programs in `guest-tests/tests/` under [`Settings::debug`](crate::Settings::debug),
    /// each with `arguments`.
    pub fn run_debug_tests(&self, arguments: &[String]) -> Result<()> {
        self.kernel(Variant::Debug)?;
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["test", "--package=tallyvm-guest-tests", "--no-fail-fast"]);
        for entry in fs::read_dir(checkout().join("guest-tests/tests"))? {
            let path = entry?.path();
            let is_program =
                path.extension().is_some_and(|end| end == "rs") || path.join("main.rs").exists();
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            match LEFT_OUT.iter().find(|(left_out, _)| *left_out == name) {
                Some((_, reason)) => progress(format_args!("leaving out {name}: {reason}")),
                None if is_program => _ = cargo.arg(format!("--test={name}")),
                None => {}
            }
        }
        cargo.arg("--");
        for (test, reason) in SKIPPED {
            progress(format_args!("leaving out {test}: {reason}"));
            cargo.args(["--skip", test]);
        }
        progress("leaving out the modules: tests that ask for them get KVM built in");
        let status = cargo
            .args(arguments)
            .current_dir(checkout())
            .envs(self.settings.environment()?)
            .env("TALLYVM_LAB_DEBUG", "true")
            .signal_when_orphaned(Signal::TERM)
            .status()
            .context("cannot run cargo")?;
        ensure!(status.success(), "tests failed with the debug host");
        Ok(())
    }
}
