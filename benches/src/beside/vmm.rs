//! A monitor that takes Firecracker's flags.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tallyvm_guest_tests::pmu::meter::Reading;

use crate::child::KillOnDrop;

pub const SOCKET: &str = "api.socket";
const OUTPUT: &str = "output";
/// Longer than KVM defers its cleaning up after a VM.
const SETTLING: Duration = Duration::from_secs(2);

pub struct Vmm {
    path: PathBuf,
    pub version: String,
}

impl Vmm {
    pub fn at(path: PathBuf) -> Result<Self> {
        let output = Command::new(&path).arg("--version").output();
        let output = output.with_context(|| format!("cannot run {}", path.display()))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let version = text.lines().next().unwrap_or_default().to_owned();
        ensure!(
            output.status.success() && !version.is_empty(),
            "{} has no --version; give Firecracker's binary",
            path.display()
        );
        Ok(Self { path, version })
    }

    /// Starts it with its API socket, on a host that has been quiet for a while. Also returns the
    /// meter from just before the process was made.
    pub fn start(&self, flags: &[&str]) -> Result<(KillOnDrop, Reading)> {
        // A monitor that is killed leaves it behind.
        _ = fs::remove_file(SOCKET);
        let output = File::create(OUTPUT)?;
        let mut command = Command::new(&self.path);
        command.args(["--api-sock", SOCKET]).args(flags);
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output);
        thread::sleep(SETTLING);
        let start = Reading::now();
        Ok((KillOnDrop(command.spawn()?), start))
    }

    /// Explains a failure by what the monitor and its guest wrote.
    pub fn explain<T>(&self, result: Result<T>) -> Result<T> {
        result.with_context(|| {
            let output = fs::read(OUTPUT).unwrap_or_default();
            let tail = String::from_utf8_lossy(&output[output.len().saturating_sub(2000)..]);
            format!("{} failed, having written {tail:?}", self.version)
        })
    }
}
