//! The mitigations for spinning vCPUs, through each of their interfaces. Their selftest has the rest.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tallyvm::{SpinBoost, Vm};
use tallyvm_guest_tests::spin::total;
use tallyvm_guest_tests::{Host, on_host, sh};

use crate::firecracker::client::{play, send};
use crate::hosts::{check_refused, doctor_json};
use crate::library::{ask, shell_guest, snapshot_of, start};
use crate::puppet::stock_kernel;
use crate::snapshots::sampling::restore_in_new_process;

/// Processes on both vCPUs, whose exits and mappings need the other's help.
const BURST: &str = "for n in 1 2 3 4; do (seq 200 | sort | wc -l) & done; wait";
const BOOSTS: [&str; 2] = ["spin_ipi_boosts", "spin_deboosts"];

/// Without paravirtual help, and on one of the host's CPUs.
fn crowded(boost: SpinBoost) -> Vm {
    let guest = shell_guest().cmdline("nopv").cpus(2).pin([0, 0]);
    start(guest.spin_boost(boost))
}

#[test]
fn a_spin_exits_and_only_the_flags_change_the_yield() {
    on_host(Host::patched().lab_only(), || {
        let plain = crowded(SpinBoost::default());
        ask(&plain, BURST);
        for name in ["ple_exits", "ple_longest_run", "spin_yields"] {
            assert!(total(&plain, name).unwrap() > 0, "{name}");
        }
        assert_eq!(BOOSTS.map(|name| total(&plain, name).unwrap()), [0, 0]);
        drop(plain);

        let boosted = crowded("ipi,deboost".parse().unwrap());
        ask(&boosted, BURST);
        for name in BOOSTS {
            assert!(total(&boosted, name).unwrap() > 0, "{name}");
        }
    });
}

#[test]
fn a_snapshot_remembers_them() {
    on_host(Host::patched().cpus(1).lab_only(), || {
        let vm = crowded("ipi,deboost".parse().unwrap());
        ask(&vm, "true");
        let snapshot = snapshot_of(&vm);
        drop(vm);
        let clone = Vm::restore(&snapshot).start().unwrap();
        ask(&clone, BURST);
        assert!(total(&clone, "spin_deboosts").unwrap() > 0);

        let mut process = restore_in_new_process("api", r#""resume_vm": false"#);
        let api = Path::new("api");
        let expected = json!({ "ipi": true, "relaxed": false, "deboost": true });
        assert_eq!(send(api, "GET /spin-boost"), (200, expected));
        play(api, "PUT /spin-boost {} => 400 after starting");
        process.kill().unwrap();
        process.wait().unwrap();
    });
}

#[test]
fn the_flag_and_the_config_key_switch_them_on() {
    on_host(Host::patched().cpus(1).lab_only(), || {
        assert_eq!(doctor_json()["features"]["spin-boost"]["available"], true);
        let ran = sh("tallyvm run --cpus 2 --cmdline nopv --spin-boost deboost --stats -- true");
        let counts = ran.stderr.split("spin_deboosts=").skip(1);
        assert!(
            counts.into_iter().any(|it| !it.starts_with('0')),
            "{ran:#?}"
        );

        // With no root to mount, the guest panics and so ends.
        let arguments = "panic=-1 reboot=k nopv";
        let config = json!({
            "boot-source": { "kernel_image_path": stock_kernel(), "boot_args": arguments },
            "machine-config": { "vcpu_count": 2, "mem_size_mib": 128 },
            "spin-boost": { "deboost": true },
            "metrics": { "metrics_path": "metrics" },
        });
        fs::write("vm.json", config.to_string()).unwrap();
        fs::write("metrics", "").unwrap();
        let log = sh("tallyvm --no-api --config-file vm.json").output();
        assert!(!log.contains("unknown keys"), "{log}");
        let lines = fs::read_to_string("metrics").unwrap();
        let mut metrics = lines.lines().map(|it| it.parse::<Value>().unwrap());
        assert!(metrics.any(|it| it["kvm"]["spin_deboosts"].as_u64() > Some(0)));
    });
}

#[test]
fn a_host_without_the_series_names_it() {
    on_host(crate::intel(), || {
        check_refused("--spin-boost ipi", &["`spin-boost`"]);
        assert_eq!(doctor_json()["features"]["spin-boost"]["available"], false);
    });
}
