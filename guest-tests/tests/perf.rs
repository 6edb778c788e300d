//! The real `perf` works in a Linux guest, in every mode with a PMU.

use std::collections::HashMap;
use std::process::Command;

use tallyvm_guest_tests::pmu::workload::LONG_LOOP_BRANCHES;
use tallyvm_guest_tests::{Host, Ran, on_host, sh};

const EVENTS: &str = "cycles:u,instructions:u,branches:u";
const PERIOD: u64 = 10_000;

/// Returns how many PMIs reached the guest without an exit.
fn assert_perf_works(mode: &str) -> u64 {
    let script = format!(
        "set -e
        perf stat -x, -e {EVENTS} -o stat.csv branch-count
        perf record -e branches:u -c {PERIOD} -o period.data branch-count
        perf record -F 10000 -o frequency.data branch-count
        busybox dmesg"
    );
    let mut tallyvm = Command::new("tallyvm");
    tallyvm.args(["run", mode, "--cpus", "2", "--stats"]);
    for program in ["perf", "busybox", "branch-count"] {
        tallyvm.arg("--file").arg(which::which(program).unwrap());
    }
    for file in ["stat.csv", "period.data", "frequency.data"] {
        tallyvm.args(["--out", file]);
    }
    let ran = Ran::of(tallyvm.args(["--", "sh", "-c", &script]));
    let direct_pmis = ran.statistic("nmi_direct_pmis");
    let kernel_log = ran.succeeds();
    assert!(kernel_log.contains("Intel PMU driver"), "{kernel_log}");
    for complaint in ["unchecked MSR access", "unknown reason", "WARNING"] {
        assert!(!kernel_log.contains(complaint), "{kernel_log}");
    }

    let stat = std::fs::read_to_string("stat.csv").unwrap();
    let rows = stat.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let counts: HashMap<_, u64> = rows
        .filter(|row| row.len() > 2)
        .map(|row| (row[2], row[0].parse().expect(&stat)))
        .collect();
    // The program's start-up adds a little to its loop.
    let is_about = |count, known| (known..known + known / 4).contains(&count);
    assert!(is_about(counts["branches:u"], LONG_LOOP_BRANCHES), "{stat}");
    assert!(
        is_about(counts["instructions:u"], 2 * LONG_LOOP_BRANCHES),
        "{stat}"
    );
    assert!(counts["cycles:u"] > 0, "{stat}");

    let in_the_program = |file| {
        let samples = sh(&format!("perf script -F ip,dso -i {file}")).succeeds();
        samples.matches("branch-count").count() as u64
    };
    let samples = in_the_program("period.data");
    assert!(
        is_about(samples, LONG_LOOP_BRANCHES / PERIOD - 1),
        "{samples}"
    );
    assert!(in_the_program("frequency.data") > 0);
    direct_pmis
}

#[test]
fn with_the_emulated_pmu() {
    on_host(Host::emulated(), || assert_perf_works("--pmu"));
}

#[test]
fn with_the_mediated_pmu() {
    on_host(Host::mediated(), || assert_perf_works("--pmu"));
}

#[test]
fn with_passthrough() {
    let direct_pmis = on_host(Host::patched(), || assert_perf_works("--pmu-passthrough"));
    assert_eq!(direct_pmis, 0);
}

#[test]
fn with_nmi_passthrough() {
    let direct_pmis = on_host(Host::patched(), || assert_perf_works("--nmi-passthrough"));
    assert!(direct_pmis >= LONG_LOOP_BRANCHES / PERIOD, "{direct_pmis}");
}
