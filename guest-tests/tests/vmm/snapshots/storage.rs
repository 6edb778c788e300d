//! Snapshots on the file systems that people give them: full ones, a tmpfs, a jail's bind mounts.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use tallyvm::sandbox::{Role, confine};
use tallyvm::{Balloon, Snapshot, Vm};
use tallyvm_guest_tests::{on_host, sh};

use super::sampling::restore_in_new_process;
use crate::amd;
use crate::firecracker::client::{play, send};
use crate::library::{ask, shell_guest, snapshot_of, start};

fn tracked_guest() -> Vm {
    let vm = start(shell_guest().track_dirty_pages(true));
    ask(&vm, "echo first > /mark");
    vm
}

fn mark_in(state: &str, memory: &str) -> String {
    let snapshot = Snapshot::open(state, memory).unwrap();
    ask(&Vm::restore(&snapshot).start().unwrap(), "cat /mark")
}

#[track_caller]
fn assert_refused<T>(result: tallyvm::Result<T>, words: &str) {
    let refusal = result.map(drop).unwrap_err().to_string();
    assert!(refusal.contains(words), "{refusal}");
}

#[test]
fn no_failure_or_slip_costs_a_snapshot() {
    on_host(amd().lab_only(), || {
        let vm = tracked_guest();
        vm.snapshot("base.state", "base").unwrap();
        sh("mkdir full; mount -t tmpfs -o size=1m none full").output();
        assert_refused(vm.snapshot("full/state", "full/memory"), "No space left");
        assert_eq!(sh("ls -A full").output(), "");

        ask(&vm, "echo second > /mark");
        vm.snapshot_diff("state", "diff").unwrap();
        assert_refused(Snapshot::open("state", "diff"), "it is a diff");
        assert_refused(vm.snapshot_diff("state", "base"), "would overwrite");
        sh("ln -s $TALLYVM_KERNEL kernel").output();
        assert_refused(vm.snapshot("state", "kernel"), "is made from");
        assert_eq!(mark_in("base.state", "base"), "first");
        Snapshot::merge("base", "diff", "base").unwrap();
        assert_eq!(mark_in("state", "base"), "second");
    });
}

#[test]
fn files_that_were_made_beforehand_are_written_in_place() {
    on_host(amd().lab_only(), || {
        sh(
            "set -e; mkdir jail small; mount -t tmpfs -o size=200m none small
            touch state small/memory jail/memory
            ln state jail/state; mount -o bind small/memory jail/memory",
        )
        .output();
        let vm = tracked_guest();
        thread::scope(|scope| {
            scope.spawn(|| {
                confine(&[Role::Snapshots]).unwrap();
                vm.snapshot("new.state", "new").unwrap();
                vm.snapshot_diff("new.state", "new").unwrap();
                vm.snapshot("jail/state", "jail/memory").unwrap();
            });
        });
        ask(&vm, "echo second > /mark");
        vm.snapshot_diff("jail/state", "jail/memory").unwrap();
        assert_eq!(mark_in("state", "small/memory"), "second");

        let in_use = Snapshot::open("state", "small/memory").unwrap();
        assert_refused(vm.snapshot("jail/state", "jail/memory"), "a clone is using");
        drop(in_use);

        // A diff finds out that it has no room before it changes anything.
        let used = fs::metadata("small/memory").unwrap().blocks() / 2;
        sh(&format!("mount -o remount,size={used}k small")).output();
        ask(&vm, "head -c 8000000 /dev/urandom > /more");
        assert_refused(vm.snapshot_diff("jail/state", "jail/memory"), "No space");
        assert_eq!(mark_in("state", "small/memory"), "second");

        assert_refused(vm.snapshot("jail/state", "jail/memory"), "No space");
        assert_refused(Snapshot::open("state", "small/memory"), "interrupted");
        assert_refused(vm.snapshot_diff("new.state", "diff"), "a full snapshot");
    });
}

#[test]
fn a_clone_leaves_its_tmpfs_alone_and_gets_zeros_from_its_balloon() {
    const SECRET: &[u8] = b"0123456789secret";
    let secrets = |path| {
        let memory = fs::read(path).unwrap();
        let pages = memory.chunks(4096);
        pages.filter(|page| page.starts_with(SECRET)).count()
    };
    on_host(amd().lab_only(), || {
        let mut balloon = Balloon::default();
        balloon.statistics_interval = Some(Duration::from_secs(60));
        let vm = start(shell_guest().balloon(balloon));
        // Copies on the way to the file follow a header, and so start no page.
        let page = [SECRET, &[1; 4096 - SECRET.len()]].concat();
        vm.write_file("/secret", &page.repeat(1024), 0o600).unwrap();
        sh("mkdir shm; mount -t tmpfs none shm").output();
        vm.snapshot("shm/state", "shm/memory").unwrap();
        drop(vm);
        assert_eq!(secrets("shm/memory"), 1024);
        sh("mount -o remount,size=$(du -ks shm | cut -f1)k shm").succeeds();

        let snapshot = Snapshot::open("shm/state", "shm/memory").unwrap();
        let clone = Vm::restore(&snapshot).start().unwrap();
        ask(&clone, "dd if=/dev/zero of=/dev/null bs=32M count=1");
        ask(
            &clone,
            "dd if=/dev/zero of=/secret bs=4M count=1 conv=notrunc",
        );
        ask(&clone, "rm /secret");

        clone.resize_balloon(90).unwrap();
        let mut size = 0;
        while size < 30 || clone.balloon_statistics().unwrap().actual_mib > size {
            size = clone.balloon_statistics().unwrap().actual_mib;
            thread::sleep(Duration::from_millis(500));
        }
        snapshot_of(&clone);
        assert_eq!(secrets("memory"), 0);
    });
}

#[test]
fn a_kill_during_a_snapshot_keeps_the_last_one_and_leaves_no_copy() {
    on_host(amd(), || {
        snapshot_of(&tracked_guest());
        let mut process = restore_in_new_process("api", r#""resume_vm": false"#);
        let create =
            r#"PUT /snapshot/create {"snapshot_path": "state", "mem_file_path": "memory"}"#;
        play(Path::new("api"), &format!("{create} => 204"));
        let inode = || fs::metadata("memory").unwrap().ino();
        let before = inode();
        let names = sh("ls -A").output();
        let client = thread::spawn(|| send(Path::new("api"), create));
        // The new file, under whatever name it has, and once it holds something.
        let is_writing = || {
            let descriptors = fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap();
            let mut files = descriptors.filter_map(|it| fs::metadata(it.unwrap().path()).ok());
            files.any(|it| it.len() == 96 << 20 && it.ino() > before && it.blocks() > 0)
        };
        while !is_writing() {
            thread::sleep(Duration::from_micros(100));
        }
        process.kill().unwrap();
        process.wait().unwrap();
        client.join().unwrap_err();
        assert_eq!(inode(), before);
        assert_eq!(sh("ls -A").output(), names);
        assert_eq!(mark_in("state", "memory"), "first");
    });
}

#[test]
fn a_pause_during_a_snapshot_is_not_lost() {
    on_host(amd(), || {
        let vm = tracked_guest();
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                snapshot_of(&vm);
                is_done.store(true, SeqCst);
            });
            while !vm.is_paused() {
                thread::sleep(Duration::from_micros(100));
            }
            assert!(!is_done.load(SeqCst));
            vm.pause().unwrap();
        });
        assert!(vm.is_paused());
    });
}
