//! At a limit of the host's or the guest's, the command ends with a message and loses nothing.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal};
use tallyvm_guest_tests::{Host, Ran, on_host, sh};

use crate::amd;
use crate::firecracker::wait_until;
use crate::shell::USER;

const RUN: &str = "run --memory 96 --timeout 20s";

/// It runs as an ordinary user, because root is exempt from some limits.
fn limited(resource: Resource, limit: u64, arguments: &str) -> Ran {
    let mut command = Command::new("tallyvm");
    command.args(arguments.split(' ')).uid(USER);
    let limit = Rlimit {
        current: Some(limit),
        maximum: Some(limit),
    };
    // SAFETY: the closure only makes a system call.
    unsafe { command.pre_exec(move || Ok(rustix::process::setrlimit(resource, limit)?)) };
    Ran::of(&mut command)
}

/// Raises the limit until the run works. Each failure before that must name it.
fn climb(resource: Resource, limits: impl Iterator<Item = u64>, name: &str) {
    for (failures, limit) in limits.enumerate() {
        let ran = limited(resource, limit, &format!("{RUN} -- true"));
        if ran.code == Some(0) {
            return assert!(failures > 0, "{name} {limit} is no limit");
        }
        println!("{name} {limit}");
        ran.says(125, &[name]);
    }
    panic!("no {name} is enough");
}

#[test]
fn a_low_ulimit_is_named() {
    on_host(amd().lab_only(), || {
        sh("chmod 666 /dev/kvm; chmod 777 .").output();
        climb(Resource::Nofile, 4..40, "ulimit -n");
        climb(Resource::Nproc, 1..10, "ulimit -u");
        climb(Resource::As, (96..200).map(|mib| mib << 20), "ulimit -v");
        // A vCPU must be stopped even so.
        limited(Resource::Sigpending, 0, &format!("{RUN} -- true")).gives(0, "", "");
        let before = sh("ls -A").output();
        let too_large = format!("{RUN} --out out -- truncate -s 1M out");
        limited(Resource::Fsize, 4096, &too_large).says(125, &["ulimit -f"]);
        assert_eq!(sh("ls -A").output(), before);
    });
}

#[test]
fn a_guest_that_lacks_memory_says_so() {
    on_host(amd(), || {
        let run = |rest| sh(&format!("tallyvm run --memory 96 {rest}"));
        let words = ["out of memory", "--memory"];
        let grow = r#"-- awk 'BEGIN { s = sprintf("%99999s", ""); for (;;) all[n++] = s n }'"#;
        run(grow).says(137, &words);
        // This much is refused at once.
        let refused = run("-- dd if=/dev/zero of=/dev/null bs=200M count=1");
        assert!(refused.stderr.contains("--memory"), "{refused:#?}");
        let full = run("-- sh -c 'cat /dev/zero > file 2> /dev/null'");
        assert!(full.code != Some(0), "{full:#?}");
        full.stderr.find("--memory").expect(&full.stderr);
        // This one was not for want of memory.
        run("-- sh -c 'kill -9 $$'").gives(137, "", "");

        let sparse = run("--out sparse -- truncate -s 960M sparse");
        sparse.says(125, &["larger than the guest's memory", "--memory"]);
    });
}

#[test]
fn a_full_disk_costs_no_earlier_result() {
    on_host(amd().lab_only(), || {
        sh("mkdir full; mount -t tmpfs -o size=64k none full; cd full
            for file in out base perf.data flamegraph.svg; do echo earlier > $file; done
            cat /dev/zero > filler 2> /dev/null; true")
        .output();
        for arguments in [
            "run --out out -- sh -c 'echo later > out'",
            "stat -e page-faults --save base -- true",
            "record -e page-faults -c 1 -- true",
        ] {
            let ran = sh(&format!("cd full; tallyvm {arguments}"));
            assert_eq!(ran.code, Some(125), "{ran:#?}");
            assert!(ran.stderr.contains("No space left"), "{ran:#?}");
        }
        let left = sh("cd full; rm filler; ls -A | wc -l; cat *").output();
        assert_eq!(left, format!("4\n{}", "earlier\n".repeat(4)));
    });
}

/// The simulator skips the time in which nothing runs.
#[test]
fn a_long_stop_during_the_boot_is_no_failure() {
    on_host(Host::emulated().icelake().cpus(1), || {
        let mut command = Command::new("tallyvm");
        let arguments = ["run", "--memory", "96", "--", "true"];
        let mut child = command.args(arguments).spawn().unwrap();
        let has_vcpu = format!("grep -q vcpu0 /proc/{}/task/*/comm", child.id());
        wait_until(|| sh(&has_vcpu).code == Some(0));
        let pid = Pid::from_child(&child);
        rustix::process::kill_process(pid, Signal::STOP).unwrap();
        thread::sleep(Duration::from_secs(121));
        assert!(fs::exists(format!("/proc/{}/fd/0", child.id())).unwrap());
        rustix::process::kill_process(pid, Signal::CONT).unwrap();
        assert!(child.wait().unwrap().success());
    });
}
