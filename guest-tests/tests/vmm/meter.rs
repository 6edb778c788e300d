//! The meter, with Linux guests, through each of its interfaces.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};
use tallyvm::Vm;
use tallyvm::pmu::{Mode, Request};
use tallyvm_guest_tests::pmu::meter;
use tallyvm_guest_tests::pmu::msr::EVENT_BRANCHES;
use tallyvm_guest_tests::pmu::route::{self, Route};
use tallyvm_guest_tests::{Host, on_host, sh};

use crate::firecracker::client::{play, send};
use crate::hosts::check_refused;
use crate::library::{ask, shell_guest, snapshot_of, start};
use crate::puppet::{PMIS, Puppet, stock_kernel};
use crate::snapshots::sampling::restore_in_new_process;

fn metered(mode: Mode) -> Request {
    let mut request = Request::new(mode);
    request.meter = true;
    request
}

/// The sum of the counts of that name in a command's messages.
fn total(messages: &str, name: &str) -> u64 {
    let pairs = messages
        .split_whitespace()
        .filter_map(|it| it.split_once('='));
    let named = pairs.filter(|&(key, _)| key == name);
    named.map(|(_, count)| count.parse::<u64>().unwrap()).sum()
}

/// The host must have one CPU, and no other guest that runs.
fn check_whole_run(flags: &str) {
    let before = meter::guest_instructions();
    let ran = sh(&format!("tallyvm run --meter {flags}"));
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    let truth = meter::guest_instructions() - before;
    for name in ["metered_instructions", "metered_cycles"] {
        let billed = total(&ran.stderr, name);
        println!("simulated: {flags}: {name} {billed}, of {truth}");
        assert!(billed.abs_diff(truth) * 100 <= truth, "{ran:#?}");
    }
}

#[test]
fn a_whole_run_is_billed_as_the_simulator_counts_it() {
    on_host(Host::patched().cpus(1).lab_only(), || {
        let neighbour = shell_guest().pmu(Request::new(Mode::Passthrough));
        let neighbour = Vm::builder(&neighbour.build().unwrap())
            .paused(true)
            .start();
        check_whole_run("--cpus 2 --stats -- true");
        check_whole_run("--pmu-passthrough -- perf record -o data perf version");
        drop(neighbour.unwrap());
    });
    on_host(Host::emulated().cpus(1).lab_only(), || {
        check_whole_run("--pmu -- perf stat perf version");
    });
}

#[test]
fn an_honest_guests_counts_and_samples_stay_exact() {
    on_host(Host::patched().lab_only(), || {
        let measure = |pmu| {
            let mut puppet = Puppet::with_pmu(stock_kernel(), pmu, &[1], "");
            let routes = [
                Route::Selector(EVENT_BRANCHES),
                Route::Fixed(0),
                Route::Fixed(1),
            ];
            let count = |route| puppet.ask(&format!("count {}", json!(route)));
            let counts = routes.map(count).map(|it| it.parse::<u64>().unwrap());
            assert_eq!(puppet.ask("sample"), PMIS.to_string());
            puppet.finish();
            counts
        };
        let plain = measure(Request::new(Mode::Passthrough));
        assert!(plain[0] > route::BRANCHES);
        assert_eq!(measure(metered(Mode::Passthrough)), plain);
        assert_eq!(
            measure(metered(Mode::NmiPassthrough(Default::default()))),
            plain
        );
    });
}

fn scrape(socket: &str) -> String {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn check_totals_survive() {
    let vm = start(shell_guest().pmu(metered(Mode::Off)));
    ask(&vm, "true");
    vm.pause().unwrap();
    let paused = vm.metered().unwrap().unwrap();
    let snapshot = snapshot_of(&vm);
    assert_eq!(snapshot.metered(), Some(paused));
    vm.resume().unwrap();
    ask(&vm, "true");
    vm.stop();
    assert!(vm.metered().unwrap().unwrap().instructions > paused.instructions);

    let clone = Vm::restore(&snapshot).paused(true).start().unwrap();
    assert_eq!(clone.metered().unwrap(), Some(paused));
    let before = meter::guest_instructions();
    clone.resume().unwrap();
    ask(&clone, "seq 1000 | sort");
    clone.pause().unwrap();
    let truth = meter::guest_instructions() - before;
    let own = clone.metered_since_start().unwrap().unwrap();
    assert!(own.instructions.abs_diff(truth) * 100 <= truth);
    assert_eq!(clone.metered().unwrap(), Some(paused + own));

    let mut process = restore_in_new_process("api", r#""resume_vm": false"#);
    let expected = json!({
        "enabled": true,
        "metered_instructions": paused.instructions,
        "metered_cycles": paused.cycles,
    });
    assert_eq!(send(Path::new("api"), "GET /meter"), (200, expected));
    let text = scrape("api");
    for words in [
        "Content-Type: text/plain; version=0.0.4",
        &format!("\ntallyvm_metered_cycles_total {}\n", paused.cycles),
        "# TYPE tallyvm_pmu_exits_total counter\n",
    ] {
        assert!(text.contains(words), "{text}");
    }
    play(
        Path::new("api"),
        r#"PUT /meter {"enabled": false} => 400 after starting"#,
    );
    process.kill().unwrap();
    process.wait().unwrap();
}

#[test]
fn totals_survive_a_pause_and_a_snapshot() {
    on_host(Host::patched().cpus(1).lab_only(), check_totals_survive);
    on_host(Host::emulated().cpus(1).lab_only(), check_totals_survive);
}

#[test]
fn a_config_file_switches_it_on_and_the_metrics_have_it() {
    on_host(Host::patched().cpus(1).lab_only(), || {
        // With no root to mount, the guest panics and so ends.
        let source =
            json!({ "kernel_image_path": stock_kernel(), "boot_args": "panic=-1 reboot=k" });
        let config = json!({
            "boot-source": source,
            "meter": { "enabled": true },
            "observer": { "syscalls": true },
            "metrics": { "metrics_path": "metrics" },
        });
        fs::write("vm.json", config.to_string()).unwrap();
        fs::write("metrics", "").unwrap();
        let before = meter::guest_instructions();
        let log = sh("tallyvm --no-api --config-file vm.json").output();
        let truth = meter::guest_instructions() - before;
        assert!(!log.contains("unknown keys"), "{log}");

        let lines = fs::read_to_string("metrics").unwrap();
        let lines = lines.lines().map(|it| it.parse::<Value>().unwrap());
        let billed: u64 = lines
            .map(|it| it["meter"]["metered_instructions"].as_u64().unwrap())
            .sum();
        assert!(billed.abs_diff(truth) * 100 <= truth, "{billed}, {truth}");
    });
}

#[test]
fn a_stock_host_with_the_mediated_vpmu_says_what_perf_cannot_do() {
    on_host(Host::mediated().cpus(1).lab_only(), || {
        check_whole_run("-- true");
        check_refused(
            "--meter --pmu",
            &["a guest that has the hardware's", "`meter`"],
        );
        let neighbour = start(shell_guest().pmu(Request::new(Mode::Kvm)));
        check_refused("--meter", &["another VM on this host", "`meter`"]);
        drop(neighbour);
    });
    on_host(crate::amd(), || {
        check_refused("--meter", &["cannot be metered"])
    });
}
