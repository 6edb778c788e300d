//! One boot of a simulated host, from start to verdict.

use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tallyvm_lab_init::Message;
use tempfile::TempDir;

use crate::simulator::{Boot, CONSOLE, LOG, MESSAGES, Simulator};
use crate::tool::last_lines;
use crate::{HostKind, Lab, Run, console, packages, profile};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The error of a run that took longer than [`Run::timeout`].
#[derive(Debug)]
pub struct DeadlinePassed(Duration);

impl fmt::Display for DeadlinePassed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "the run did not end within {}; if it is only slow, raise --timeout",
            humantime::format_duration(self.0)
        )
    }
}

impl std::error::Error for DeadlinePassed {}

/// The simulation ended by itself, with these last words.
#[derive(Debug)]
struct HostStopped(String);

impl fmt::Display for HostStopped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the host stopped before the command ended:\n{}", self.0)
    }
}

/// How a run ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The command's exit code, or 128 plus the signal that killed it.
    pub code: u8,
    /// The directory with the logs, which is kept unless the code is 0.
    pub logs: Option<PathBuf>,
}

impl Lab {
    /// Boots a host and runs a command on it, passing on its output as it comes.
    ///
    /// It is an error if the host's kernel complains, whatever becomes of the command.
    pub fn run(
        &self,
        run: &Run,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<Outcome> {
        let (scratch, ended) = self.boot(run, stdout, stderr)?;
        let (code, scratch) = judge(run, scratch, |_| ended)?;
        Ok(Outcome {
            code,
            logs: (code != 0).then(|| scratch.keep()),
        })
    }

    /// Like [`Self::run`], for a command that makes the host's kernel panic. Returns the kernel's log.
    ///
    /// The panic is a complaint like any other, so [`Run::expected_warnings`] must name its reason.
    pub fn run_until_panic(
        &self,
        run: &Run,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<String> {
        let (scratch, ended) = self.boot(run, stdout, stderr)?;
        let verdict = |log: &str| match ended {
            Ok(code) => bail!("the command exited with {code}, and the host did not panic"),
            Err(error) if error.is::<HostStopped>() && console::has_panic(log) => Ok(log.into()),
            Err(error) => Err(error),
        };
        Ok(judge(run, scratch, verdict)?.0)
    }

    /// Simulates `run` to its end. Returns the directory with the logs, and the command's exit code.
    fn boot(
        &self,
        run: &Run,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<(TempDir, Result<u8>)> {
        let mut run = run.clone();
        if let Some(stand_in) = self.settings.stand_in {
            stand_in.answer_survey(run.host)?;
            if stand_in.replaces(run.host) {
                let (host, observe, slowdown) = stand_in.host();
                run.host_args += stand_in.host_args(run.host);
                run.host = host;
                run.observe = run.observe.or(observe);
                run.timeout = run.timeout.saturating_mul(slowdown);
            }
        }
        let run = &run;
        run.check()?;
        let bochs = match run.host {
            HostKind::Amd => packages::require(&self.cache, packages::QEMU).map(|()| None)?,
            _ => Some(self.bochs()?),
        };
        let guest = self.guest_files(run.guest)?;
        let host = self.kernel(run.host.kernel())?;
        let root = run.root_file_system(&self.programs()?, &host, &guest)?;

        let scratch = self.cache.scratch("runs")?;
        let directory = scratch.path();
        let initramfs = tempfile::tempfile_in(directory)?;
        root.write(&initramfs)?;
        let boot = Boot {
            run,
            directory,
            vmlinux: &host.vmlinux(),
            command_line: &run.command_line(),
            initramfs,
        };
        let simulator = match &bochs {
            Some(bochs) => Simulator::bochs(bochs, boot)?,
            None => Simulator::qemu(boot)?,
        };
        let ended = follow(simulator, run, directory, stdout, stderr);
        if let (Some(destination), Ok(0)) = (&run.profile, &ended) {
            let guest_symbols = run.guest_symbols.clone().or(guest.symbols());
            let guest_symbols = guest_symbols.context("the guest's kernel has no symbols")?;
            profile::save(directory, &host.symbols(), &guest_symbols, destination)?;
        }
        Ok((scratch, ended))
    }
}

/// Adds the kernel's complaints to the `verdict` on its log, and keeps the logs of a run that failed.
fn judge<T>(
    run: &Run,
    scratch: TempDir,
    verdict: impl FnOnce(&str) -> Result<T>,
) -> Result<(T, TempDir)> {
    let log = read_log(&scratch.path().join(CONSOLE));
    let verdict = console::check_no_other_complaint(&log, &run.expected_warnings)
        .and(verdict(&log))
        .and_then(|value| console::check_all_said(&log, &run.expected_warnings).map(|()| value));
    match verdict {
        Ok(value) => Ok((value, scratch)),
        Err(error) => Err(error.context(format!(
            "the run failed, and its logs are in {}",
            scratch.keep().display()
        ))),
    }
}

/// Acts on init's messages until the last, and returns the command's exit code.
fn follow(
    mut simulator: Simulator,
    run: &Run,
    directory: &Path,
    stdout: &mut dyn Write,
    stderr: &mut dyn Write,
) -> Result<u8> {
    let start = Instant::now();
    let mut port = File::open(directory.join(MESSAGES))?;
    let mut stream = Vec::new();
    let mut outputs = run.outputs.iter();
    let mut next_output = || outputs.next().context("init sent a file too many");
    let mut missing = Vec::new();
    loop {
        let has_stopped = simulator.has_stopped()?;
        port.read_to_end(&mut stream)?;
        while let Some(message) = Message::decode(&mut stream) {
            match message {
                Message::Stdout(bytes) => pass_on(&bytes, stdout)?,
                Message::Stderr(bytes) => pass_on(&bytes, stderr)?,
                Message::Output(content) => save(next_output()?, &content)?,
                Message::NoOutput(reason) => missing.push(format!(
                    "cannot copy back {}: {reason}",
                    next_output()?.display()
                )),
                // A failed command's own code says more than the files that it did not write.
                Message::Exit(0) if !missing.is_empty() => bail!(missing.join("; ")),
                Message::Exit(code) => return Ok(code),
                Message::Failure(reason) => bail!("the host's init failed: {reason}"),
            }
        }
        if has_stopped {
            let [console, log] =
                [CONSOLE, LOG].map(|name| last_lines(&read_log(&directory.join(name)), 8));
            bail!(HostStopped(format!("{console}\n{log}")));
        }
        if start.elapsed() > run.timeout {
            return Err(anyhow!(DeadlinePassed(run.timeout)));
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn pass_on(bytes: &[u8], sink: &mut dyn Write) -> Result<()> {
    sink.write_all(bytes)
        .and_then(|()| sink.flush())
        .context("cannot pass on the command's output")
}

fn save(path: &Path, content: &[u8]) -> Result<()> {
    let created = path.parent().map_or(Ok(()), fs::create_dir_all);
    created
        .and_then(|()| fs::write(path, content))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
