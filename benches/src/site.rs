//! One benchmark in one mode, as the host sees it: starting the probe, on bare metal or in a guest.

use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_lab::NO_THROTTLING;
use tempfile::TempDir;

use crate::figure::Figure;
use crate::mode::Mode;
use crate::tools::{Program, Tools};

/// Far more than any benchmark takes, so that only a stuck guest meets it.
const GUEST_TIMEOUT: &str = "10m";

const PROBE: &str = "bench-probe";

/// Where the probe is: beside the runner.
pub fn probe() -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name(PROBE);
    ensure!(
        path.exists(),
        "{} is missing; build all of tallyvm-bench",
        path.display()
    );
    Ok(path)
}

/// How to start the probe for one benchmark.
#[derive(Debug)]
pub struct Probe {
    /// The benchmark's name.
    pub benchmark: &'static str,
    /// More flags for `tallyvm run`.
    pub flags: &'static [&'static str],
    /// The programs that the benchmark runs.
    pub programs: &'static [Program],
}

/// Where one measurement is taken.
#[derive(Debug)]
pub struct Site<'a> {
    /// The system under test.
    pub mode: Mode,
    /// The host's CPU that it runs on.
    pub cpu: usize,
    probe: Probe,
    tools: &'a Tools,
    /// The working directory, with a link to each of the benchmark's programs.
    directory: TempDir,
}

impl<'a> Site<'a> {
    /// Gets the programs that `probe` needs.
    pub fn new(tools: &'a Tools, probe: impl Into<Probe>, mode: Mode, cpu: usize) -> Result<Self> {
        let probe = probe.into();
        let directory = tempfile::tempdir()?;
        for program in probe.programs {
            symlink(tools.find(*program)?, directory.path().join(program.name()))?;
        }
        Ok(Self {
            mode,
            cpu,
            probe,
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
        self.command_with(&["run"], &[])
    }

    /// Does `work` on a thread that stays on the site's CPU, as do the processes that it starts.
    pub fn on_cpu<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let pinned = || {
            pin_thread(0, self.cpu);
            work()
        };
        thread::scope(|scope| {
            scope
                .spawn(pinned)
                .join()
                .expect("the thread does not panic")
        })
    }

    /// The guests' kernel.
    pub fn kernel(&self) -> Result<PathBuf> {
        Ok(path::absolute(self.tools.kernel_for(self.mode)?)?)
    }

    /// The directory in which the commands run.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// As [`command`](Self::command), with another `action` of tallyvm's. The words of `wrapper` are
    /// a command that gets the probe's as its further arguments.
    pub fn command_with(&self, action: &[&str], wrapper: &[&str]) -> Result<Command> {
        let Probe {
            benchmark,
            flags,
            programs,
        } = self.probe;
        let mode = self.mode;
        let arguments = |cpu: usize| [benchmark.into(), mode.to_string(), cpu.to_string()];
        let mut words = Vec::from_iter(wrapper.iter().map(PathBuf::from));
        words.push(probe()?);
        if mode == Mode::BareMetal {
            let mut probe = Command::new(&words[0]);
            probe.args(&words[1..]).args(arguments(self.cpu));
            probe.current_dir(&self.directory);
            probe.env("PATH", self.directory.path());
            return Ok(probe);
        }
        let mut files = Vec::from_iter(programs.iter().map(|program| program.name().into()));
        if !wrapper.is_empty() {
            // A file that is not the program itself goes into the working directory.
            files.extend(words.pop());
            words.push(Path::new(".").join(PROBE));
        }
        let mut tallyvm = Command::new(&self.tools.tallyvm);
        tallyvm
            .args(action)
            .args(["--pin", &self.cpu.to_string()])
            .args(["--timeout", GUEST_TIMEOUT, "--cmdline", NO_THROTTLING])
            .arg("--kernel")
            .arg(self.kernel()?)
            .args(mode.flag().map(|flag| format!("--{flag}")))
            .args(mode.settings())
            .args(flags)
            .args(
                files
                    .iter()
                    .flat_map(|file: &PathBuf| [Path::new("--file"), file]),
            )
            .arg("--")
            .args(&words)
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
