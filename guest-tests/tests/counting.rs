//! A known loop has the same count in a Linux guest as on bare metal, wherever its vCPU is put.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_guest_tests::pmu::workload::{LONG_LOOP_BRANCHES, same_count};
use tallyvm_guest_tests::{Host, in_lab, on_host, sh};

const MOVES: usize = 8;
const PREEMPTIONS_PER_MOVE: u64 = 3;

fn vcpu_thread(process: u32) -> libc::pid_t {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let mut tasks = tasks.map(Result::unwrap);
    let vcpu = tasks.find(|task| fs::read(task.path().join("comm")).unwrap() == b"vcpu0\n");
    vcpu.unwrap().file_name().to_str().unwrap().parse().unwrap()
}

fn preemptions(thread: libc::pid_t) -> u64 {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap();
    let count = status
        .lines()
        .find_map(|line| line.strip_prefix("nonvoluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

/// Moves the vCPU between two CPUs, and on each one wakes up until that has preempted it.
fn harass(vcpu: libc::pid_t) {
    for cpu in [0, 1].repeat(MOVES / 2) {
        pin_thread(vcpu, cpu);
        pin_thread(0, cpu);
        let enough = preemptions(vcpu) + PREEMPTIONS_PER_MOVE;
        while preemptions(vcpu) < enough {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

fn assert_counts_match_bare_metal(mode: &str) {
    let expected = sh("branch-count").output().trim().parse().unwrap();
    // The rest is the way into and out of the two ioctls.
    assert!((LONG_LOOP_BRANCHES..LONG_LOOP_BRANCHES + 1000).contains(&expected));

    let mut vmm = Command::new("tallyvm")
        .args(["run", mode, "--pin", "1", "--", "branch-count"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(vmm.stdout.take().unwrap()).lines();
    let mut counts = lines.map(|line| line.unwrap().parse::<u64>().unwrap());
    let undisturbed = counts.next().unwrap();
    harass(vcpu_thread(vmm.id()));
    drop(vmm.stdin.take());
    let harassed: Vec<_> = counts.collect();
    assert!(vmm.wait().unwrap().success());

    println!("bare metal {expected}, guest {undisturbed}, harassed {harassed:?}");
    assert!(!harassed.is_empty());
    for count in harassed.into_iter().chain([undisturbed]) {
        assert!(same_count(count, expected, in_lab()));
    }
}

#[test]
fn with_the_emulated_pmu() {
    on_host(Host::emulated(), || assert_counts_match_bare_metal("--pmu"));
}

#[test]
fn with_the_mediated_pmu() {
    on_host(Host::mediated(), || assert_counts_match_bare_metal("--pmu"));
}

#[test]
fn with_passthrough() {
    on_host(Host::patched(), || {
        assert_counts_match_bare_metal("--pmu-passthrough")
    });
}

/// CPU 0 cannot arm, so the moves also turn NMI exiting on and off.
#[test]
fn with_nmi_passthrough() {
    on_host(Host::patched(), || {
        assert_counts_match_bare_metal("--nmi-passthrough")
    });
}
