//! `cargo lab check-all`: the checks that are too slow for CI.

use std::io;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::checkout::{cargo, run_visibly};
use crate::distro_tests::ON_THE_DISTRO_HOST;
use crate::progress::progress;
use crate::{Cpu, HostKind, Lab, Pass, Sweep};

/// One part of `cargo lab check-all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum Check {
    /// The released example and README program build unchanged
    ReleasedPrograms,
    /// cargo-semver-checks finds no break of the released API
    Semver,
    /// tallyvm installs from a git URL, and runs a guest
    InstallGit,
    /// tallyvm installs from its packages, and runs a guest
    InstallPackages,
    /// The tests that CI leaves out: sweeps, and KVM as modules
    SlowTests,
    /// The kernel, counting, isolation and snapshot tests pass on Ice Lake and Sapphire Rapids
    Processors,
    /// KVM's selftests for the PMU, in full
    Selftests,
    /// Each kernel patch passes checkpatch.pl, and builds
    Series,
    /// The guest tests pass on the debug host
    DebugTests,
    /// The tests of the series pass on the distro host, also while it observes KVM
    Distro,
    /// The guest tests pass with the emulator filter enforced, and it refuses nothing
    FilterTests,
}

impl Lab {
    /// Runs each of `checks`, even after one has failed.
    pub fn check_all(&self, checks: &[Check]) -> Result<()> {
        let mut failed = Vec::new();
        for &check in checks {
            progress(format_args!("checking {check:?}"));
            if let Err(error) = self.check(check) {
                progress(format_args!("{check:?} failed: {error:#}"));
                failed.push(check);
            }
        }
        ensure!(failed.is_empty(), "these checks failed: {failed:?}");
        Ok(())
    }

    fn check(&self, check: Check) -> Result<()> {
        match check {
            Check::ReleasedPrograms => self.build_released_programs(),
            Check::Semver => self.check_semver(),
            Check::InstallGit => self.install_from_git(),
            Check::InstallPackages => self.install_from_packages(),
            Check::SlowTests => run_visibly(
                cargo()
                    .args(["test", "--workspace", "--no-fail-fast", "--tests"])
                    .args(["--", "--ignored", "--skip", ON_THE_DISTRO_HOST])
                    .envs(self.settings.environment()?),
            ),
            Check::Processors => self.test_other_processors(),
            Check::Selftests => {
                use HostKind::{Core, Emulated, Mediated, Patched, Switchable};
                for host in [Emulated, Mediated, Core, Patched, Switchable] {
                    self.run_selftests(host, Cpu::Skylake, Sweep::Whole, &mut io::stdout())?;
                }
                Ok(())
            }
            Check::Series => self.check_series(Some(1)),
            Check::DebugTests => self.run_debug_tests(&[]),
            Check::FilterTests => self.run_filter_tests(&[]),
            Check::Distro => {
                self.run_distro_tests(Pass::value_variants(), &["--include-ignored".into()])
            }
        }
    }
}
