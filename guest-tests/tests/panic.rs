//! A host that panics stops a CPU whose guest takes the NMIs.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_guest_tests::{Host, until_host_panics};

/// Has the panic stop the other CPUs as kdump does: by NMI alone.
const BY_SHOOTDOWN: &str = "lab_nmi/parameters/panic_by_shootdown";
const WITHOUT_TRACKING: &str = "lab_switches/parameters/without_nmi_tracking";

const STOPPED: &str = "CPU 1 stopped";
const RUNNING: &str = "CPU 1 is still running";

/// Turns `switches` on, and panics on CPU 0 while CPU 1 runs a guest. Returns what became of CPU 1.
///
/// The guest counts, or KVM would not lend it the NMIs. It only spins: one that sampled would exit
/// so often that a bare NMI might find the host.
fn fate_of_the_guests_cpu(switches: &[&str]) -> String {
    let console = until_host_panics(Host::switchable(), "sysrq triggered crash", || {
        pin_thread(0, 0);
        #[expect(clippy::zombie_processes, reason = "the panic ends it")]
        let mut vmm = Command::new("tallyvm")
            .args(["run", "--nmi-passthrough", "--pin", "1", "--"])
            .arg("pmu-puppet")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        writeln!(vmm.stdin.as_mut().unwrap(), "hold\nbusy").unwrap();
        let answers = BufReader::new(vmm.stdout.as_mut().unwrap()).lines();
        assert_eq!(Vec::from_iter(answers.take(2).flatten()), ["ok", "ok"]);
        // The exits that brought those lines die down.
        thread::sleep(Duration::from_micros(500));

        for switch in switches {
            fs::write(format!("/sys/module/{switch}"), "1").unwrap();
        }
        fs::write("/proc/sysrq-trigger", "c").unwrap();
    });
    let mut reports = console
        .lines()
        .filter_map(|line| line.split_once("lab_nmi: "));
    reports.next_back().expect(&console).1.to_owned()
}

#[test]
fn an_ordinary_panic_stops_the_cpu() {
    assert_eq!(fate_of_the_guests_cpu(&[]), STOPPED);
}

#[test]
fn the_shootdown_stops_the_cpu() {
    assert_eq!(fate_of_the_guests_cpu(&[BY_SHOOTDOWN]), STOPPED);
}

/// This also shows that the guest of these tests does take the NMIs.
#[test]
fn without_tracking_the_guest_swallows_the_shootdown() {
    let fate = fate_of_the_guests_cpu(&[BY_SHOOTDOWN, WITHOUT_TRACKING]);
    assert_eq!(fate, RUNNING);
}
