//! `tallyvm run -- PROGRAM` behaves as the program itself would.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use tallyvm_guest_tests::{Ran, in_lab, on_host, sh};

use crate::{amd, intel};

#[test]
fn streams_and_exit_codes_are_the_programs_own() {
    on_host(intel(), || {
        // Every byte value, and several times the windows and buffers on the way.
        let mut random = fastrand::Rng::with_seed(1);
        let input: Vec<_> = (0..1_500_000).map(|_| random.u8(..)).collect();
        fs::write("input", &input).unwrap();
        sh("tallyvm run --cpus 2 -- sh -c 'tee /dev/stderr; exit 42' < input > out 2> err")
            .gives(42, "", "");
        assert!(fs::read("out").unwrap() == input && fs::read("err").unwrap() == input);

        let script = r#"printf '[%s]' "$@" $(id -u) "$SECRET"; cat; ls -d /proc/1 /sys/bus /dev/null
            echo '<0>from the kernel' > /dev/kmsg; sleep 1000 & kill -SEGV $$"#;
        let mut command = Command::new("tallyvm");
        command.args([
            "run", "--", "sh", "-c", script, "sh", "a b", "", "$x\n'\"", "--pmu",
        ]);
        let expected = "[a b][][$x\n'\"][--pmu][0][]/dev/null\n/proc/1\n/sys/bus\n";
        Ran::of(command.env("SECRET", "the host's")).gives(128 + 11, expected, "");

        sh("tallyvm run -- sh -c 'for n in 1 2 3; do echo out; echo err >&2; done' 2>&1").gives(
            0,
            &"out\nerr\n".repeat(3),
            "",
        );
        // The program leaves its endless input unread, and its reader goes away.
        sh("yes | (tallyvm run -- yes; echo $? >&2) | head -1").gives(0, "y\n", "141\n");
    });
}

#[test]
fn a_stream_may_be_a_socket_that_does_not_block() {
    on_host(amd(), || {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        let theirs = OwnedFd::from(theirs);
        let mut command = Command::new("tallyvm");
        command.args([
            "run",
            "--",
            "sh",
            "-c",
            "read size; head -c $size /dev/zero",
        ]);
        command.stdin(theirs.try_clone().unwrap()).stdout(theirs);
        let mut child = command.spawn().unwrap();
        drop(command);
        writeln!(ours, "2000000").unwrap();
        // It fills up meanwhile.
        ours.read_exact(&mut [0]).unwrap();
        thread::sleep(Duration::from_secs(1));
        assert_eq!(io::copy(&mut ours, &mut io::sink()).unwrap(), 1_999_999);
        assert!(child.wait().unwrap().success());
    });
}

#[test]
fn files_go_in_and_come_back() {
    on_host(amd(), || {
        sh(r#"set -e
            mkdir elsewhere results
            echo data > 'elsewhere/a file'
            printf '#!/bin/env sh\ncat "a file" > copy; cp copy results/deep; cp copy flat; chmod 755 copy\n' > elsewhere/script
            chmod +x elsewhere/script
            tallyvm run --file 'elsewhere/a file' --file elsewhere/script \
                --out copy --out results/deep --out "$PWD/results/flat" -- ./script
            test -x copy
            cat copy results/deep results/flat"#)
        .gives(0, "data\ndata\ndata\n", "");

        sh("tallyvm run --out pipe -- mkfifo pipe").says(125, &["pipe", "not a regular file"]);
        sh("tallyvm run --out absent -- false").says(1, &["absent", "No such file"]);
        sh("echo junk > junk; chmod +x junk; tallyvm run -- ./junk").says(126, &["Exec format"]);
        // The agent mounts its own /dev over whatever the initramfs has there.
        sh("mkdir -p /dev/shm; cd /dev/shm; echo hidden > f; tallyvm run --file f -- cat f")
            .gives(0, "hidden\n", "");
    });
}

#[test]
fn programs_bring_their_libraries() {
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libraries");
    // In an archive, since the lab refuses a program whose libraries it cannot find.
    let archive = built.join("all.tar");
    if !in_lab() {
        // app finds libnear by its own location, and libnear finds libfar by the environment.
        let script = r"set -e; mkdir -p $0; cd $0; mkdir -p bin lib far
            c() { source=$1; shift; echo $source | cc -xc - -xnone -fPIC $@; }
            c 'int far(void) { return 7; }' -shared -o far/libfar.so
            c 'int far(void); int near(void) { return far(); }' -shared -o lib/libnear.so -Lfar -lfar
            c 'int near(void); int main(void) { return near(); }' -o bin/app -Llib -lnear \
                -Wl,-rpath,'$ORIGIN/../lib',-rpath-link,far
            tar -cf all.tar bin lib far";
        Ran::of(Command::new("sh").args(["-c", script]).arg(&built)).output();
    }
    on_host(amd().file(&archive), || {
        Ran::of(Command::new("tar").arg("-xf").arg(&archive)).output();
        let run = |arguments| sh(&format!("LD_LIBRARY_PATH=far tallyvm run {arguments}"));
        run("-- bin/app").gives(7, "", "");
        let stat = run("--file bin/app -- perf stat -e page-faults ./app");
        assert!(
            stat.code == Some(7) && stat.stderr.contains("page-faults"),
            "{stat:#?}"
        );
    });
}

#[test]
fn perf_does_not_mistake_its_streams_for_perf_data() {
    on_host(amd(), || {
        let record = "perf record -q -e page-faults -c 1 ./busybox echo hello";
        let report = "perf script -F comm | uniq";
        let run = "tallyvm run --file /bin/busybox";
        sh(&format!("{run} --out perf.data -- {record}")).gives(0, "hello\n", "");
        assert_eq!(sh(report).output().trim(), "busybox");

        let both = sh(&format!(
            "{run} --file /bin/perf -- sh -c '{record}; {report}'"
        ))
        .output();
        assert_eq!(
            Vec::from_iter(both.split_whitespace()),
            ["hello", "busybox"]
        );
        let counts = sh(&format!(
            "{run} -- perf stat -o /dev/stdout -e page-faults busybox true"
        ));
        assert!(counts.output().contains("page-faults"));
    });
}

#[test]
fn a_guest_that_does_not_finish_is_explained() {
    on_host(amd(), || {
        sh("tallyvm run --timeout 2s -- sleep 1000").says(124, &["timed out after 2s"]);
        // Nobody reads the output, so tallyvm is stuck in a write when its time is up.
        sh("mkfifo stuck; tallyvm run --timeout 5s -- yes 1<> stuck").says(124, &["timed out"]);
        sh("tallyvm run -- sh -c 'echo c > /proc/sysrq-trigger'").says(
            125,
            &[
                "kernel panicked before the program",
                "sysrq triggered crash",
            ],
        );
        sh("tallyvm run -- poweroff -f").says(125, &["powered off before the program"]);
        for (arguments, code) in [("--timeout 0.1 -- sleep 9", 124), ("-- reboot -f", 125)] {
            let ran = sh(&format!("tallyvm run --stats {arguments}"));
            assert!(
                ran.code == Some(code) && ran.stderr.contains("tallyvm: vcpu0: exits="),
                "{ran:#?}"
            );
        }
        sh("tallyvm run --cmdline initcall_blacklist=virtio_vsock_init -- true").says(
            125,
            &["CONFIG_VIRTIO_VSOCKETS", "cannot reach the host over vsock"],
        );
        sh("tallyvm run --cmdline rdinit=/absent -- true").says(
            125,
            &["panicked before its agent answered: ", "not syncing"],
        );
    });
}
