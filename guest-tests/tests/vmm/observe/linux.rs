//! The tables agree with a Linux guest's own strace and `/proc`.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::identity;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use tallyvm::observe::{Process, Report};
use tallyvm::pmu::{Presence, Series};
use tallyvm::{Config, ConfigBuilder, InstalledKernel, ObserverScope, Vm};
use tallyvm_guest_tests::{Host, Image, on_host, sh};

use super::{last_named, report_of, start_observed};
use crate::library::{ask, script, shell_guest};

const STRACE: &str = "/usr/bin/strace";
const ZSTD: &str = "/usr/bin/zstd";
/// Twice as long as the thesis waits before it takes a process for dead.
const LONG_SLEEP: Duration = Duration::from_secs(10);

/// Without the series `watch`, and with it.
fn on_both_hosts(prepare: fn(Host) -> Host, test: impl Fn()) {
    for host in [Host::emulated(), Host::patched()] {
        on_host(
            prepare(host.memory_mib(2048).file(STRACE).file(ZSTD)),
            &test,
        );
    }
}

fn check_calls_and_threads(vm: &Vm) {
    ask(vm, "seq 20000 > text");
    let log = ask(vm, "strace -f -qq -o log zstd -q -T2 -1 text; cat log");
    let mut calls = BTreeMap::new();
    let mut threads = BTreeSet::new();
    // The first is the `execve`, which another address space makes.
    for line in log.lines().skip(1) {
        let (thread, call) = line.split_once(' ').unwrap();
        threads.insert(thread);
        if let Some((name, _)) = call.trim().split_once('(')
            && !name.starts_with('<')
        {
            *calls.entry(name.to_owned()).or_insert(0) += 1;
        }
    }

    let report = report_of(vm);
    let zstd = last_named(&report, "zstd");
    println!("{} calls by {} threads", zstd.syscall_count, threads.len());
    assert_eq!(zstd.syscalls, calls);
    assert!(zstd.has_ended && threads.len() > 2);
    assert_eq!(zstd.threads.len(), threads.len());
    let written = zstd.descriptors.iter().map(|it| it.requested_write_bytes);
    assert_eq!(
        written.sum::<u64>().to_string(),
        ask(vm, "wc -c < text.zst")
    );
}

/// The guest's processes that have user memory, apart from the shell that counts them.
fn true_count(vm: &Vm) -> usize {
    let list = "for it in /proc/[0-9]*; do if test -e $it/exe; then echo; echo it; fi; done";
    ask(vm, list).matches("it").count() - 1
}

/// As in a build, two run at a time. Some start another program, and some are killed.
fn check_burst_and_sleeper(vm: &Vm, sleep: Duration) {
    vm.launch(&script("mkfifo never; exec zstd -q <> never > /dev/null"))
        .unwrap();
    let before = report_of(vm).processes.len();
    ask(
        vm,
        "work() { for it in $(seq 25); do
            (:); /bin/sh -c :; /bin/sh -c 'kill -KILL $$'; (exec /bin/sh -c :)
        done; }
        work 2> /dev/null & work 2> /dev/null; wait",
    );
    thread::sleep(sleep);
    let report = report_of(vm);
    let live = report.live_processes().count();
    let seen = report.processes.len() - before;
    let truth = true_count(vm);
    println!("{seen} address spaces came, and {live} are live, of {truth}");
    assert!(seen >= 200 && !report.is_partial());
    assert_eq!(live, truth);
    assert!(!last_named(&report, "zstd").has_ended);
    let idle = Duration::from_nanos(report.idle_samples * report.sample_period_ns);
    assert!(idle > sleep * 3 / 2, "{idle:?}");
}

/// Two children of one shell have the same stack and FS base, and take turns on one vCPU.
fn check_siblings(vm: &Vm) {
    const ROUNDS: u64 = 300;
    let before = report_of(vm).processes.len();
    let game = format!(
        "mkfifo ping pong; exec 3<>ping 4<>pong
        (i=0; while [ $i -lt {ROUNDS} ]; do echo; read x; i=$((i+1)); done >&3 <&4) &
        (i=0; while [ $i -lt {ROUNDS} ]; do read x; echo; umask 2; i=$((i+1)); done <&3 >&4)
        wait"
    );
    ask(vm, &format!("taskset 1 sh -c '{game}'"));
    let report = report_of(vm);
    let calls = |it: &Process, name| it.syscalls.get(name).copied().unwrap_or(0);
    let players = report.processes[before..]
        .iter()
        .filter(|it| calls(it, "write") > 10);
    let mut counts = Vec::new();
    for player in players {
        counts.push((calls(player, "write"), calls(player, "umask") >= ROUNDS));
        assert!(calls(player, "umask") % ROUNDS == 0, "{player:#?}");
        assert_eq!(player.switches.is_some(), has_series());
        let switches = player.switches.unwrap_or(ROUNDS);
        assert!((ROUNDS - 2..ROUNDS * 3).contains(&switches), "{switches}");
    }
    counts.sort_unstable();
    assert_eq!(counts, [(ROUNDS, false), (ROUNDS, true)]);
}

fn has_series() -> bool {
    let all = tallyvm::kernel_series().unwrap();
    all.contains(&(Series::Watch, Presence::Present))
}

/// Reading random bytes is nearly all ChaCha, in the kernel.
fn check_kernel_names(vm: &Vm) {
    let before = report_of(vm).processes.len();
    ask(vm, "dd if=/dev/urandom of=/dev/null bs=1M count=12");
    let report = report_of(vm);
    let mut functions = report.processes[before..]
        .iter()
        .flat_map(|it| it.kernel_functions.keys());
    assert!(functions.any(|name| name.contains("chacha")), "{report:#?}");
}

fn check_guest(guest: ConfigBuilder, sleep: Duration) {
    let guest = guest.program(STRACE).program(ZSTD).cpus(2).memory_mib(384);
    let vm = start_observed(guest, ObserverScope::Syscalls);
    check_calls_and_threads(&vm);
    check_siblings(&vm);
    check_kernel_names(&vm);
    check_burst_and_sleeper(&vm, sleep);
}

#[test]
fn on_the_labs_kernel() {
    on_both_hosts(identity, || {
        check_guest(shell_guest(), Duration::from_millis(100))
    });
}

#[test]
#[ignore = "it sleeps: `cargo lab check-all slow-tests` runs it"]
fn on_the_labs_kernel_with_a_long_sleep() {
    on_both_hosts(identity, || check_guest(shell_guest(), LONG_SLEEP));
}

fn check_debian(cmdline: &str) {
    let with_debian = |host: Host| host.image(Image::DebianInstalled).lab_only();
    on_both_hosts(with_debian, || {
        let archive = Image::DebianInstalled.path();
        sh(&format!("tar -xf {} -C /", archive.display())).succeeds();
        let kernel = InstalledKernel::find().unwrap();
        let guest = Config::builder(kernel.image).modules(kernel.modules);
        check_guest(guest.cmdline(cmdline).program("sh"), LONG_SLEEP);
    });
}

#[test]
#[ignore = "it starts Debian's kernel: `cargo lab check-all slow-tests` runs it"]
fn on_debians_kernel_with_page_table_isolation() {
    check_debian("pti=on");
}

#[test]
#[ignore = "it starts Debian's kernel: `cargo lab check-all slow-tests` runs it"]
fn on_debians_kernel_without_it() {
    check_debian("pti=off");
}

#[test]
fn run_writes_the_report_and_samples_find_the_busy_process() {
    on_host(Host::patched(), || {
        let program = "busybox awk 'BEGIN { for (i = 0; i < 100000; i++); print i }'";
        let flags = "--observe seen.json --observe-flamegraph seen.svg";
        sh(&format!("tallyvm run {flags} -- {program}")).gives(0, "100000\n", "");
        let graph = fs::read_to_string("seen.svg").unwrap();
        assert!(graph.contains("<title>busybox (") && graph.contains("<title>[user] "));
        let report: Report = serde_json::from_slice(&fs::read("seen.json").unwrap()).unwrap();
        let awk = last_named(&report, "busybox");
        assert_eq!((awk.syscalls["write"], awk.syscalls["exit_group"]), (1, 1));
        let samples: u64 = report.processes.iter().map(|it| it.user_samples).sum();
        assert!(
            samples >= 2 && awk.user_samples + 1 >= samples,
            "{report:#?}"
        );

        sh("tallyvm run --observe no/such -- true").says(125, &["no/such"]);
        sh("tallyvm run --observe a --out a -- true").says(125, &["would overwrite"]);
        assert!(!Path::new("a").exists());
    });
}
