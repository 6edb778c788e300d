//! The host that the runner is on: whether it is fit, and which modes it offers as it was booted.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kvm_ioctls::Kvm;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tallyvm_guest_tests::pmu::{allowed_cpus, meter};
use tallyvm_lab::NO_THROTTLING;
use tallyvm_nmi::host::Facts;
use tallyvm_vpmu::Request;

use crate::benchmarks::{Benchmark, WITH_LBR};
use crate::mode::Mode;
use crate::results::Machine;
use crate::tools::Tools;

/// Below this, perf would throttle the shortest period that a benchmark uses.
const SAMPLE_RATE: u64 = 10_000_000;

/// Refuses a host that can measure no mode, with the cause and the remedy.
pub fn check_fitness() -> Result<()> {
    let facts = Facts::gather(false);
    ensure!(facts.is_intel, "its processor is not Intel's");
    ensure!(!facts.is_guest, "it is a virtual machine, not bare metal");
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root, "the benchmarks need root");
    let kvm = Kvm::new().context("cannot open /dev/kvm; load kvm_intel")?;
    tallyvm_vpmu::Host::probe(&kvm).plan(&Request::new(tallyvm_vpmu::Mode::Kvm))?;
    ensure!(
        !facts.has_watchdog,
        "its NMI watchdog holds a counter; run `sysctl kernel.nmi_watchdog=0`"
    );
    Ok(())
}

/// A fit host.
#[derive(Debug)]
pub struct Host {
    /// It is one of the lab's.
    pub is_simulated: bool,
    /// Its programs.
    pub tools: Tools,
    /// The report of `tallyvm doctor --json`.
    doctor: Value,
}

impl Host {
    /// Examines this host, which [`check_fitness`] has passed.
    pub fn examine() -> Result<Self> {
        let is_simulated = meter::is_present()?;
        let tools = if is_simulated {
            Tools::provided()?
        } else {
            Tools::build()?
        };
        let mut doctor = Command::new(&tools.tallyvm);
        let report = doctor.args(["doctor", "--json"]).output();
        let report = report.context("cannot run tallyvm")?.stdout;
        Ok(Self {
            is_simulated,
            tools,
            doctor: serde_json::from_slice(&report).context("tallyvm doctor gave no report")?,
        })
    }

    /// What tells it from other hosts.
    pub fn machine(&self) -> Machine {
        let cpuinfo = read("/proc/cpuinfo");
        let brand = |line: &str| Some(line.strip_prefix("model name")?.split_once(": ")?.1.into());
        // The ID itself is to be kept secret.
        let digest = Sha256::digest(format!("tallyvm-bench {}", read("/etc/machine-id")));
        Machine {
            name: if self.is_simulated {
                "the lab".into()
            } else {
                read("/proc/sys/kernel/hostname")
            },
            processor: cpuinfo.lines().find_map(brand).unwrap_or_default(),
            id: format!("{digest:.12x}"),
        }
    }

    /// Its kernel's release.
    pub fn kernel(&self) -> String {
        read("/proc/sys/kernel/osrelease")
    }

    /// Whether its KVM offers PMU passthrough.
    pub fn is_patched(&self) -> bool {
        self.doctor["modes"]["pmu-passthrough"]["backend"] == "passthrough"
    }

    /// The CPU to measure on: the one `wanted`, or else the last, since the first takes external NMIs.
    pub fn cpu(&self, wanted: Option<usize>) -> Result<usize> {
        let allowed = allowed_cpus();
        let chosen = allowed
            .iter()
            .filter(|&cpu| wanted.is_none_or(|it| it == cpu));
        chosen
            .last()
            .with_context(|| format!("--cpu must be one of {allowed}"))
    }

    /// Refuses what needs another host setting, and names that.
    pub fn offers(&self, benchmark: &Benchmark, mode: Mode) -> Result<()> {
        let problem =
            |report: &Value| anyhow!("{}", report["problem"].as_str().unwrap_or_default());
        if let Some(flag) = mode.flag() {
            let report = &self.doctor["modes"][flag];
            match (mode, report["backend"].as_str()) {
                (_, None) => return Err(problem(report)),
                (Mode::Emulated, Some("mediated")) => {
                    bail!("boot the host with kvm_intel.enable_mediated_pmu=0")
                }
                (Mode::Mediated, Some("emulated")) => {
                    bail!(
                        "boot a kernel with the mediated vPMU, and kvm_intel.enable_mediated_pmu=1"
                    )
                }
                (Mode::PmuPassthrough, Some("mediated")) => {
                    bail!("boot a kernel with the tallyvm patches")
                }
                (Mode::AutoUnmask, _) if self.doctor["series"]["auto-unmask"] != true => {
                    bail!("boot a kernel with the series `auto-unmask` of the tallyvm patches")
                }
                _ => {}
            }
        }
        let lvtpc = &self.doctor["settings"]["lvtpc"];
        if mode == Mode::ZeroExit && lvtpc["available"] != true {
            return Err(problem(lvtpc));
        }
        if let Some(feature) = benchmark.feature.map(|it| &self.doctor["features"][it])
            && feature["available"] != true
        {
            return Err(problem(feature));
        }
        let lbr = &self.doctor["settings"]["lbr"];
        if benchmark.flags.contains(&WITH_LBR) && lbr["available"] != true {
            return Err(problem(lbr));
        }
        // In these modes the host's perf takes the PMIs.
        if matches!(mode, Mode::BareMetal | Mode::Emulated) && throttles() {
            let settings = NO_THROTTLING.replace("sysctl.", "");
            bail!("the host's perf would throttle; run `sysctl {settings}`");
        }
        Ok(())
    }
}

fn throttles() -> bool {
    let rate = read("/proc/sys/kernel/perf_event_max_sample_rate").parse();
    !rate.is_ok_and(|rate: u64| rate >= SAMPLE_RATE)
        || !["0", "100"].contains(&&*read("/proc/sys/kernel/perf_cpu_time_max_percent"))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}
