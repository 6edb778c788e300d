//! Clones have their devices, clocks and randomness, from full snapshots and from diffs.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use tallyvm::{Balloon, Drive, Entropy, Interface, Ipv4Settings, Snapshot, Vm, Vsock};
use tallyvm_guest_tests::{on_host, sh};

use super::sampling::restore_in_new_process;
use crate::firecracker::client::play;
use crate::host_side::make_tap;
use crate::intel;
use crate::library::{ask, script, shell_guest, start};

fn with_every_device() -> Vm {
    make_tap();
    fs::write("disk", [b'a'; 65536]).unwrap();
    let mut interface = Interface::new("net", "tap0");
    interface.ipv4 = Some(Ipv4Settings::new([10, 0, 0, 2].into(), 24));
    let mut balloon = Balloon::default();
    (balloon.target_mib, balloon.statistics_interval) = (1, Some(Duration::from_secs(60)));
    let config = shell_guest()
        .program("vsock-peer")
        .cpus(2)
        .track_dirty_pages(true);
    let config = config
        .drive(Drive::new("data", "disk"))
        .interface(interface);
    start(
        config
            .vsock(Vsock::new("v"))
            .entropy(Entropy::default())
            .balloon(balloon),
    )
}

fn refusal(state: &str, memory: &str) -> String {
    Snapshot::open(state, memory).unwrap_err().to_string()
}

/// Leaves the last snapshot as `state` and `memory`.
fn take_diffs(vm: &Vm) {
    vm.snapshot("full.state", "full").unwrap();
    // The devices write these pages, and not the guest.
    ask(
        vm,
        "ping -c 1 10.0.0.1
        dd if=/dev/vda of=/copy bs=64k iflag=direct",
    );
    vm.snapshot_diff("first.state", "diff").unwrap();
    ask(vm, "ping -c 1 -s 1000 10.0.0.1; echo second > /mark");
    vm.pause().unwrap();
    vm.snapshot_diff("state", "diff").unwrap();
    let blocks = |path| fs::metadata(path).unwrap().blocks();
    assert!(blocks("diff") * 4 < blocks("full"));
    assert!(refusal("state", "diff").contains("it is a diff"));
    assert!(refusal("state", "full").contains("merge the diffs"));
    Snapshot::merge("full", "diff", "memory").unwrap();

    // Only the marks in the BIOS area tell the two apart.
    vm.snapshot("again.state", "again").unwrap();
    assert!(refusal("state", "again").contains("another snapshot's"));
    let [merged, again] = ["memory", "again"].map(|path| fs::read(path).unwrap());
    let pages = merged.chunks(4096).zip(again.chunks(4096)).enumerate();
    let differing = Vec::from_iter(pages.filter(|(_, (a, b))| a != b).map(|(index, _)| index));
    assert_eq!(differing, [0xd1, 0xd2, 0xd4, 0xd5, 0xd6], "{differing:x?}");
}

fn check_clone(clone: &Vm) {
    assert_eq!(
        ask(
            clone,
            "echo $(cat /mark) $(nproc) $(tr -d a < /copy | wc -c)"
        ),
        "second 2 0"
    );
    // The connection that was open has been reset.
    ask(clone, "until test -e /hung-up; do :; done");
    ask(clone, "ping -c 1 10.0.0.1; head -c 64 /dev/hwrng > /random");
    ask(
        clone,
        "taskset 2 sh -c 'echo clone | dd of=/dev/vda conv=fsync'",
    );
    assert!(fs::read("own").unwrap().starts_with(b"clone") && fs::read("disk").unwrap()[0] == b'a');

    let listener = UnixListener::bind("w_7").unwrap();
    ask(
        clone,
        "vsock-peer call 7 < /dev/null > /dev/null & sleep 0.02",
    );
    listener.accept().unwrap();
    let balloon = clone.balloon_statistics().unwrap();
    assert!(balloon.actual_mib == 1 && balloon.guest.contains_key("free_memory"));
    clone.resize_balloon(2).unwrap();
    while clone.balloon_statistics().unwrap().actual_mib != 2 {
        thread::sleep(Duration::from_millis(5));
    }

    assert!(ask(clone, "dmesg").contains("reseeded due to virtual machine fork"));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(ask(clone, "date +%s").parse::<u64>().unwrap().abs_diff(now) < 5);
    assert!(
        ask(clone, "cut -d. -f1 /proc/uptime")
            .parse::<u64>()
            .unwrap()
            < 100
    );
}

#[test]
fn a_clone_of_merged_diffs_has_every_device_and_so_has_one_through_the_api() {
    on_host(intel().lab_only(), || {
        let vm = with_every_device();
        let listener = UnixListener::bind("v_7").unwrap();
        vm.launch(&script("vsock-peer call 7 < /dev/null; touch /hung-up"))
            .unwrap();
        let _connection = listener.accept().unwrap();
        take_diffs(&vm);
        drop(vm);

        sh("cp disk own; date -s @$(($(date +%s) + 86400))").succeeds();
        let snapshot = Snapshot::open("state", "memory").unwrap();
        let snapshot = snapshot
            .drive_path("data", "own")
            .unwrap()
            .vsock_path("w")
            .unwrap();
        check_clone(&Vm::restore(&snapshot).sandbox(true).start().unwrap());

        let more = r#""track_dirty_pages": true, "network_overrides": [{"iface_id": "net", "host_dev_name": "tap1"}]"#;
        let mut process = restore_in_new_process("api", more);
        let files = r#""snapshot_path": "api.state", "mem_file_path": "memory""#;
        let script = format!(
            r#"GET / => 200 Paused
            GET /vm/config => 200 "host_dev_name":"tap1"
            GET /machine-config => 200 "vcpu_count":2
            GET /balloon => 200 "stats_polling_interval_s":60
            PUT /snapshot/load {{{files}}} => 400 after starting
            PATCH /vm {{"state": "Resumed"}} => 204
            PATCH /drives/data {{"drive_id": "data", "path_on_host": "own"}} => 204
            PUT /snapshot/create {{{files}}} => 400 pause it
            PATCH /vm {{"state": "Paused"}} => 204
            PUT /snapshot/create {{"snapshot_path": "absent/state", "mem_file_path": "m"}} => 400 No such
            PUT /snapshot/create {{{files}, "snapshot_type": "Diff"}} => 204"#
        );
        play(Path::new("api"), &script);
        process.kill().unwrap();
        process.wait().unwrap();

        let snapshot = Snapshot::open("api.state", "memory").unwrap();
        assert_eq!(snapshot.machine().drives[0].path, Path::new("own"));
        assert_eq!(
            ask(&Vm::restore(&snapshot).start().unwrap(), "cat /mark"),
            "second"
        );
    });
}
