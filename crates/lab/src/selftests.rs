//! Linux's KVM selftests for the PMU, which the model and the kernel series answer to.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::progress::step;
use crate::tool::{self, Tool};
use crate::{Cpu, HostKind, Lab, Run, Variant, packages};

/// Three of upstream's, and the core series' own.
const SELFTESTS: [&str; 4] = [
    "vmx_pmu_caps_test",
    "pmu_event_filter_test",
    "pmu_counters_test",
    "pmu_passthrough_test",
];

const OPTIONAL_SELFTESTS: [&str; 4] = [
    "emulator_filter_test",
    "meter_test",
    "spin_boost_test",
    "watch_test",
];

/// How much of `pmu_counters_test` to run. The other selftests always run whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sweep {
    /// Guest PMU versions 0 to 2, which are those that KVM implements.
    Slice,
    /// Versions 0 to 5.
    Whole,
}

impl Sweep {
    fn script(self, host: HostKind) -> String {
        let [caps, filter, counters, passthrough] = SELFTESTS;
        let sweep = match self {
            Self::Whole => format!("./{counters}"),
            // The test takes no options. It announces each version, and ends at its first failure.
            Self::Slice => format!(
                "mkfifo progress; ./{counters} >progress &
                awk '/PMU version 3/ {{ done = 1; exit }} {{ print }} END {{ exit !done }}' progress
                kill $!"
            ),
        };
        match host.kernel() {
            Variant::Stock => format!("./{caps}; ./{filter}; {sweep}"),
            _ => format!("./{passthrough}; ./{caps}; ./{filter}; {sweep}"),
        }
    }
}

impl Lab {
    /// Runs the selftests on one boot of `host`, and writes what they print to `output`.
    ///
    /// It is an error if one of them fails, or says that it skipped anything.
    pub fn run_selftests(
        &self,
        host: HostKind,
        cpu: Cpu,
        sweep: Sweep,
        output: &mut dyn Write,
    ) -> Result<()> {
        // Without this the tests silently leave out their cases for KVM's instruction emulator.
        let mut switches = vec!["force_emulation_prefix"];
        if host == HostKind::Switchable {
            // The tests know nothing of our mode, so they do not opt in.
            switches.push("force_pmu_passthrough");
        }
        // Unlike a boot argument, this fails if the kernel has no such switch.
        let turn_on = |switch| format!("echo 1 >/sys/module/kvm/parameters/{switch}; ");
        let script = String::from_iter(switches.into_iter().map(turn_on)) + &sweep.script(host);
        let mut run = Run::new(["sh", "-e", "-c", &script]);
        run.host = host;
        run.cpu = cpu;
        run.files = self.selftests()?.into();

        let name = format!("{host:?}").to_lowercase();
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let outcome = step(&format!("running the selftests on the {name} host"), || {
            self.run(&run, &mut stdout, &mut stderr)
        });
        let said = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        output.write_all(said.as_bytes())?;
        let outcome = outcome?;
        if let Some(logs) = outcome.logs {
            let code = outcome.code;
            let logs = logs.display();
            bail!("a selftest exited with {code} on the {name} host; logs are in {logs}");
        }
        if let Some(line) = said.lines().find(|line| reports_a_skip(line)) {
            bail!("a selftest skipped a case on the {name} host: {line}");
        }
        Ok(())
    }

    /// The core series' own selftest, as a static program.
    pub fn passthrough_selftest(&self) -> Result<PathBuf> {
        let [.., own] = self.selftests()?;
        Ok(own)
    }

    /// The selftest of an optional series, as a static program.
    pub fn optional_selftest(&self, name: &str) -> Result<PathBuf> {
        let built = self.build_selftests(Variant::Patched, OPTIONAL_SELFTESTS)?;
        let found = built.into_iter().find(|path| path.ends_with(name));
        found.with_context(|| format!("no optional series has the selftest {name}"))
    }

    /// The selftests as static programs. The core series leaves upstream's as they are.
    pub(crate) fn selftests(&self) -> Result<[PathBuf; 4]> {
        self.build_selftests(Variant::Core, SELFTESTS)
    }

    fn build_selftests<const N: usize>(
        &self,
        variant: Variant,
        names: [&str; N],
    ) -> Result<[PathBuf; N]> {
        let key = variant.series()?.add_to(self.linux_archive()?.key);
        let key = key.with_all(names);
        let entry = self.cache.entry("selftests", &key, |entry| {
            packages::require(&self.cache, packages::BUILD)?;
            let source = self.linux_source(variant)?;
            let scratch = self.cache.scratch("selftests")?;
            let objects = scratch.path();
            let built = |name| objects.join("x86").join(name);
            let make = || -> Result<Command> {
                let mut make = tool::make(&self.cache)?;
                make.current_dir(&source);
                Ok(make)
            };
            step("building the KVM selftests", || {
                make()?.env("KBUILD_OUTPUT", objects).arg("headers").run()?;
                make()?
                    .arg("--directory=tools/testing/selftests/kvm")
                    .arg(format!("OUTPUT={}", objects.display()))
                    .arg(format!(
                        "KHDR_INCLUDES=-isystem {}/usr/include",
                        objects.display()
                    ))
                    .arg("USERLDFLAGS=-static -s")
                    .args(names.map(built))
                    .run()
            })?;
            for name in names {
                fs::rename(built(name), entry.join(name))?;
            }
            Ok(())
        })?;
        Ok(names.map(|name| entry.join(name)))
    }
}

fn reports_a_skip(line: &str) -> bool {
    line.replace("skip:0 ", "").to_lowercase().contains("skip")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_reporting_a_skip_is_noticed() {
        for line in [
            "1..0 # SKIP - Requirement not met: kvm_is_pmu_enabled()",
            "ok 5 vmx_pmu_caps.lbr_perf_capabilities # SKIP",
            "No PMU, skipping test",
            "# Totals: pass:5 fail:0 xfail:0 xpass:0 skip:1 error:0",
        ] {
            assert!(reports_a_skip(line), "{line}");
        }
        assert!(!reports_a_skip(
            "# Totals: pass:6 fail:0 xfail:0 xpass:0 skip:0 error:0"
        ));
    }
}
