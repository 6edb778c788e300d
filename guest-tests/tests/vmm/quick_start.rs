//! Which kernel boots when none is named, and what a start costs. `--nocapture` shows the figures.

use std::process::Command;

use serde_json::Value;
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::{Guest, Host, Ran, on_host, sh};

use crate::amd;

/// The meter is one CPU's.
fn metered_host() -> Host {
    Host::patched().cpus(1).lab_only()
}

/// The instructions of a second `tallyvm run FLAGS -- true`, host and guest together.
fn cost_of_second_run(flags: &[&str]) -> u64 {
    let mut run = Command::new("tallyvm");
    run.arg("run").args(flags).args(["--", "true"]);
    run.env_remove("TALLYVM_KERNEL");
    let mut cost = || Reading::of(|| Ran::of(&mut run).gives(0, "", "")).instructions;
    let first = cost();
    let second = cost();
    println!("simulated instructions with {flags:?}: first run {first}, second run {second}");
    second
}

fn check_start(limit: u64) {
    let copied_in = cost_of_second_run(&[]);
    let with_host_fs = cost_of_second_run(&["--host-fs"]);
    assert!(copied_in <= limit);
    assert!(with_host_fs <= limit + limit / 4);
}

/// A part of the report of `doctor`, which runs with the shell's `assignments`.
fn doctor(assignments: &str, key: &str) -> Value {
    let report = sh(&format!(
        "unset TALLYVM_KERNEL; {assignments} /bin/tallyvm doctor --json"
    ));
    serde_json::from_str::<Value>(&report.output()).unwrap()[key].take()
}

#[test]
fn the_small_kernel_starts_within_60_million_instructions() {
    on_host(metered_host(), || {
        sh("mkdir -p ~/.local/share/tallyvm; mv $TALLYVM_KERNEL ~/.local/share/tallyvm").output();
        check_start(60_000_000);
    });
}

#[test]
#[ignore = "it simulates the unpacking of a kernel: `cargo lab check-all slow-tests` runs it"]
fn debians_kernel_starts_within_400_million_instructions_the_second_time() {
    on_host(metered_host().guest(Guest::Debian), || {
        check_start(400_000_000);
    });
}

#[test]
fn the_kernel_is_the_named_the_users_the_systems_or_the_distributions() {
    on_host(amd().guest(Guest::Debian), || {
        let kernel = doctor("", "kernel");
        assert_eq!(kernel["source"], "distribution");
        let image = kernel["path"].as_str().unwrap();
        for (assignments, path, source) in [
            ("", "/usr/share/tallyvm/vmlinux", "small"),
            ("", "/usr/local/share/tallyvm/vmlinux", "small"),
            ("", "/work/.local/share/tallyvm/vmlinux", "small"),
            ("XDG_DATA_HOME=/data", "/data/tallyvm/vmlinux", "small"),
            ("TALLYVM_KERNEL=/boot/named", "/boot/named", "named"),
        ] {
            sh(&format!("mkdir -p $(dirname {path}); ln {image} {path}")).output();
            let kernel = doctor(assignments, "kernel");
            assert_eq!([&kernel["path"], &kernel["source"]], [path, source]);
        }
        let problem = doctor("TALLYVM_KERNEL=/absent", "kernel")["problem"].to_string();
        assert!(problem.contains("/absent"), "{problem}");
        let text = sh("tallyvm doctor").output();
        assert!(text.contains("Guests boot /work/.local/share/"), "{text}");
        sh("test ! -e .cache").output();
    });
}

#[test]
fn doctor_finds_virtiofsd_or_names_the_remedy() {
    on_host(amd(), || {
        assert_eq!(doctor("", "virtiofsd")["version"], "1.14.0");
        let problem = doctor("PATH=/nowhere", "virtiofsd")["problem"].to_string();
        assert!(problem.contains("cargo install virtiofsd"), "{problem}");
        sh("mkdir -p /usr/libexec; mv /bin/virtiofsd /usr/libexec").output();
        assert_eq!(doctor("", "virtiofsd")["path"], "/usr/libexec/virtiofsd");
    });
}

#[test]
fn with_a_full_cache_disk_the_guest_boots_and_the_next_run_recovers() {
    on_host(amd().guest(Guest::Debian), || {
        sh("mkdir /cache; mount -t tmpfs -o size=1m tmpfs /cache").output();
        let run = "XDG_CACHE_HOME=/cache tallyvm run -- echo up";
        let slow = sh(run).says(0, &["starts slowly", "No space left", "XDG_CACHE_HOME"]);
        assert_eq!(slow.stdout, "up\n");
        sh("ls /cache/tallyvm/kernels").gives(0, "lock\n", "");

        sh("mount -o remount,size=200m /cache").output();
        sh(run).gives(0, "up\n", "");
        sh("test -s /cache/tallyvm/kernels/*/vmlinux; mount -o remount,ro /cache").output();
        sh(run).gives(0, "up\n", "");
    });
}

#[test]
fn debians_kernel_skips_nothing_that_perf_or_the_user_asks_for() {
    on_host(amd().guest(Guest::Debian), || {
        let facts = |flags| {
            let script = "mount -t tracefs none /sys/kernel/tracing; cd /sys/kernel/tracing
                cat available_events events/irq/softirq_entry/format /proc/sys/kernel/tainted
                cat /sys/devices/system/cpu/vulnerabilities/*; ls /sys/bus/event_source/devices";
            sh(&format!("tallyvm run {flags} -- sh -c '{script}'")).output()
        };
        let whole = facts("--cmdline initcall_blacklist=");
        assert!(whole.contains("sched:sched_switch"), "{whole}");
        assert!(whole == facts("--file /bin/perf --cmdline module.sig_enforce=1"));
        // Without perf, an enum in a format keeps its name.
        assert!(!whole.contains("TIMER_SOFTIRQ"));
        assert!(facts("").contains("TIMER_SOFTIRQ"));
    });
}
