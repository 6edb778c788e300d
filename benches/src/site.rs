//! One benchmark in one mode, as the host sees it: starting the probe, on bare metal or in a guest.

use std::env;
use std::os::unix::fs::symlink;
use std::path::{self, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use tallyvm_lab::NO_THROTTLING;
use tempfile::TempDir;

use crate::benchmarks::Benchmark;
use crate::figure::Figure;
use crate::mode::Mode;
use crate::tools::Tools;

/// Far more than any benchmark takes, so that only a stuck guest meets it.
const GUEST_TIMEOUT: &str = "10m";

/// Where the probe is: beside the runner.
pub fn probe() -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name("bench-probe");
    ensure!(
        path.exists(),
        "{} is missing; build all of tallyvm-bench",
        path.display()
    );
    Ok(path)
}

/// Where one measurement is taken.
#[derive(Debug)]
pub struct Site<'a> {
    /// The system under test.
    pub mode: Mode,
    /// The host's CPU that it runs on.
    pub cpu: usize,
    benchmark: &'a Benchmark,
    tools: &'a Tools,
    /// The working directory, with a link to each of the benchmark's programs.
    directory: TempDir,
}

impl<'a> Site<'a> {
    /// Gets the programs that `benchmark` needs.
    pub fn new(tools: &'a Tools, benchmark: &'a Benchmark, mode: Mode, cpu: usize) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        for program in benchmark.programs {
            symlink(tools.find(*program)?, directory.path().join(program.name()))?;
        }
        Ok(Self {
            mode,
            cpu,
            benchmark,
            tools,
            directory,
        })
    }

    /// Runs the probe once, and returns its figures. Most benchmarks need no more of the host.
    pub fn run_probe(&self) -> Result<Vec<Figure>> {
        figures_of(&self.command()?.stdin(Stdio::null()).output()?)
    }

    /// A command that runs the probe, in a new guest unless the mode is bare metal.
    pub fn command(&self) -> Result<Command> {
        let Self {
            benchmark, mode, ..
        } = self;
        let arguments = |cpu: usize| [benchmark.name.into(), mode.to_string(), cpu.to_string()];
        if *mode == Mode::BareMetal {
            let mut probe = Command::new(probe()?);
            probe.args(arguments(self.cpu)).current_dir(&self.directory);
            probe.env("PATH", self.directory.path());
            return Ok(probe);
        }
        let mut tallyvm = Command::new(&self.tools.tallyvm);
        tallyvm
            .args(["run", "--pin", &self.cpu.to_string()])
            .args(["--timeout", GUEST_TIMEOUT, "--cmdline", NO_THROTTLING])
            .arg("--kernel")
            .arg(path::absolute(&self.tools.kernel)?)
            .args(mode.flag().map(|flag| format!("--{flag}")))
            .args(benchmark.flags)
            .args((benchmark.programs.iter()).flat_map(|program| ["--file", program.name()]))
            .arg("--")
            .arg(probe()?)
            .args(arguments(0))
            .current_dir(&self.directory);
        Ok(tallyvm)
    }
}

/// The figures of a probe that has ended, or its complaint.
pub fn figures_of(output: &Output) -> Result<Vec<Figure>> {
    ensure!(
        output.status.success(),
        "{} ({})",
        String::from_utf8_lossy(&output.stderr).trim(),
        output.status
    );
    serde_json::from_slice(&output.stdout).context("the probe gave no figures")
}
