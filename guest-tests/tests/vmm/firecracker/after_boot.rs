//! What may change after boot, and a PMU that was asked for at `/pmu`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::Value;
use tallyvm_guest_tests::pmu::workload::{LONG_LOOP_BRANCHES, same_count};
use tallyvm_guest_tests::{Host, in_lab, on_host};

use super::client::{play, send};
use super::wait_until;
use crate::shell::make_initrd_of;

const PAUSES: u64 = 20;

const SETUP: &str = r#"
    PUT /logger {"log_path": "log"} => 204
    PUT /metrics {"metrics_path": "metrics"} => 204
    PUT /drives/a {"drive_id": "a", "path_on_host": "file", "is_root_device": false} => 204
    PUT /balloon {"amount_mib": 0, "deflate_on_oom": false} => 204
    PUT /boot-source {"kernel_image_path": "vmlinux", "initrd_path": "initrd", "boot_args": "console=ttyS0 loglevel=0 reboot=k panic=-1"} => 204

    PUT /pmu {"mode": "pmu-passthrough", "counters": {"gp": 200}} => 204
    PUT /actions {"action_type": "InstanceStart"} => 400 pmu:
    PUT /pmu {"mode": "pmu-passthrough"} => 204
    PUT /actions {"action_type": "InstanceStart"} => 204
"#;

const OVER_THE_LOG: &str = r#"
    PATCH /vm {"state": "Paused"} => 204
    PUT /snapshot/create {"snapshot_path": "./log", "mem_file_path": "m"} => 400 snapshot_path: it would overwrite log
    PUT /snapshot/create {"snapshot_path": "s", "mem_file_path": "metrics"} => 400 mem_file_path: it would overwrite metrics
    PATCH /vm {"state": "Resumed"} => 204
"#;

#[test]
fn pauses_lose_no_count_and_a_running_vm_follows_firecrackers_rules() {
    on_host(Host::patched(), || {
        make_initrd_of("branch-count");
        fs::write("file", [0; 4096]).unwrap();
        symlink(env::var_os("TALLYVM_KERNEL").unwrap(), "vmlinux").unwrap();
        let mut command = Command::new("tallyvm");
        command.args(["--api-sock", "api", "--level", "Off"]);
        let mut vmm = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let socket = Path::new("api");
        wait_until(|| UnixStream::connect(socket).is_ok());
        play(socket, SETUP);

        let console = BufReader::new(vmm.stdout.take().unwrap()).lines();
        let mut counts = console.filter_map(|line| line.unwrap().trim().parse::<u64>().ok());
        let first = counts.next().unwrap();
        assert!(first.abs_diff(LONG_LOOP_BRANCHES) < 1000, "{first}");
        let pmu_loads = || {
            send(socket, r#"PUT /actions {"action_type": "FlushMetrics"}"#);
            let text = fs::read_to_string("metrics").unwrap();
            let line: Value = text.lines().last().unwrap().parse().unwrap();
            line["pmu"]["pmu_loads"].as_u64().unwrap()
        };
        pmu_loads();
        for _ in 0..PAUSES {
            play(socket, r#"PATCH /vm {"state": "Paused"} => 204"#);
            play(socket, r#"PATCH /vm {"state": "Resumed"} => 204"#);
            thread::sleep(Duration::from_micros(200));
        }
        // So pauses fell while the guest had its counters in the hardware.
        assert!(pmu_loads() > PAUSES / 4);
        play(
            socket,
            include_str!("../../../../crates/vmm/tests/firecracker/after-boot.txt"),
        );

        play(socket, OVER_THE_LOG);

        // At the end of its input init exits, and Linux panics and reboots.
        vmm.stdin.as_ref().unwrap().write_all(b"\x04").unwrap();
        let later = Vec::from_iter(counts);
        let is_right = |&count: &u64| same_count(count, first, in_lab());
        assert!(
            !later.is_empty() && later.iter().all(is_right),
            "{first} {later:?}"
        );
        assert_eq!(vmm.wait().unwrap().code(), Some(0));
    });
}
