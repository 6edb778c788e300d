//! The library's commands, files and counts.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{self, Stdio};
use std::time::Duration;

use tallyvm::pmu::{Mode, Request};
use tallyvm::{Command, ConfigBuilder, Error, Vm};
use tallyvm_guest_tests::pmu::workload::LONG_LOOP_BRANCHES;
use tallyvm_guest_tests::{Host, on_host};

use crate::amd;
use crate::library::{ask, script, shell_guest, snapshot_of, start};

#[test]
fn one_guest_runs_many_commands_and_moves_files() {
    on_host(amd(), || {
        let vm = start(shell_guest());
        let mut input = vec![0; 300_000];
        fastrand::Rng::with_seed(7).fill(&mut input);
        let command = script("cat; echo $A $PWD >&2; exit 3").input(input.clone());
        let output = vm.run(&command.env("A", "b").current_dir("/new")).unwrap();
        assert!(output.stdout == input && output.stderr == b"b /new\n");
        assert_eq!(output.status.code(), Some(3));

        vm.write_file("/deep/file", &input, 0o600).unwrap();
        assert!(vm.read_file("/deep/file").unwrap() == input);
        vm.write_file("hello", b"#!/bin/sh\necho hello", 0o755)
            .unwrap();
        assert_eq!(vm.run(&Command::new("hello")).unwrap().stdout, b"hello\n");
        let absent = vm.read_file("absent").unwrap_err();
        assert!(
            matches!(&absent, Error::GuestFile { cause, .. } if cause.raw_os_error() == Some(2))
        );
        let refused = vm.write_file("/proc/new", &input, 0).unwrap_err();
        assert!(matches!(refused, Error::GuestFile { .. }), "{refused}");
        let absent = vm.run(&Command::new("absent"));
        assert!(matches!(absent, Err(Error::ProgramNotFound(_))));

        // Neither can end without the other.
        ask(&vm, "mkfifo pipe");
        let [reader, writer] = ["cat pipe", "echo through > pipe"].map(|it| vm.spawn(&script(it)));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        assert_eq!(
            runtime.block_on(reader.unwrap()).unwrap().stdout,
            b"through\n"
        );
        assert!(writer.unwrap().wait().unwrap().status.success());

        // What is cancelled dies with its children, even if its input is stuck, and all are reaped.
        let stuck = script("sleep 1000 & touch started; sleep 1000").input(input);
        let running = vm.spawn(&stuck).unwrap();
        ask(&vm, "until rm started 2> /dev/null; do :; done");
        drop(running);
        let timed_out = vm.run(&stuck.timeout(Duration::from_millis(500)));
        assert!(matches!(timed_out, Err(Error::TimedOut(_))));
        ask(
            &vm,
            "while cat /proc/[0-9]*/stat | grep -q '(sleep)\\|) Z'; do :; done",
        );

        let counted = vm.run(&script("true").events(["page-faults"])).unwrap();
        assert!(counted.count("page-faults") > Some(10));
        let refused = vm
            .run(&script("true").events(["page-faults", "cycles"]))
            .unwrap_err();
        assert!(matches!(&refused, Error::CannotCount { event, .. } if event == "cycles"));
    });
}

fn counting_guest() -> ConfigBuilder {
    // A Rust program parses its own addresses when it starts.
    let config = shell_guest().program("branch-count").cmdline("norandmaps");
    let config = config.pin([0]);
    config.pmu(Request::new(Mode::Passthrough))
}

/// The neighbour is a guest on the same CPU, which wakes thousands of times a second to count.
#[test]
#[ignore = "a sweep: `cargo lab check-all slow-tests` runs it"]
fn counts_repeat_in_fresh_vms_and_in_clones_beside_a_noisy_neighbour() {
    on_host(Host::patched().cpus(1), || {
        let neighbour = start(counting_guest());
        let noise = script("echo > started; while :; do read -t 0.0003 <> pipe; done");
        ask(&neighbour, "mkfifo pipe started");
        let _noise = neighbour
            .spawn(&noise.events(["instructions", "branches"]))
            .unwrap();
        ask(&neighbour, "cat started");
        let loads = || neighbour.vcpus()[0].statistics().read().unwrap().pmu_loads;

        let command = script("exec branch-count < /dev/null").events(["instructions:u"]);
        // It rests during boots, which it would only make longer.
        neighbour.pause().unwrap();
        let mut disturbed = 0;
        let count = |vm: Vm| {
            vm.wait_ready().unwrap();
            neighbour.resume().unwrap();
            let before = loads();
            let output = vm.run(&command).unwrap();
            disturbed += u32::from(loads() > before);
            neighbour.pause().unwrap();
            assert!(output.counts[0].is_exact(), "{output:?}");
            output.counts[0].value
        };
        let original = start(counting_guest());
        original.wait_ready().unwrap();
        let snapshot = snapshot_of(&original).pin([0]).unwrap();
        let fresh = (0..20).map(|_| start(counting_guest()));
        let clones = (0..20).map(|_| Vm::restore(&snapshot).start().unwrap());
        let counts = Vec::from_iter(fresh.chain(clones).map(count));

        let least = *counts.iter().min().unwrap();
        let most = *counts.iter().max().unwrap();
        println!("from {least} to {most} instructions; the neighbour counted in {disturbed} runs");
        assert!(disturbed >= 30);
        assert!(
            least > 2 * LONG_LOOP_BRANCHES && most - least <= least / 10_000,
            "{counts:?}"
        );
    });
}

#[test]
fn the_function_runner_gives_each_request_a_clone_and_its_count() {
    on_host(Host::patched().lab_only(), || {
        let function = "cat >> /seen; cat /seen; ! grep -q fail /seen";
        let mut runner = process::Command::new("sh");
        let start = "ifconfig lo up; exec function-runner $TALLYVM_KERNEL 0 sh -c \"$0\"";
        let mut runner = runner
            .args(["-c", start, function])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let greeting = BufReader::new(runner.stdout.take().unwrap()).lines().next();
        let greeting = greeting.unwrap().unwrap();
        let post = |body: &str| {
            let mut stream = TcpStream::connect(greeting.rsplit('/').next().unwrap()).unwrap();
            let length = body.len();
            write!(
                stream,
                "POST / HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}"
            )
            .unwrap();
            let mut reply = String::new();
            stream.read_to_string(&mut reply).unwrap();
            let mut lines = reply.lines();
            let count = lines.find_map(|line| line.strip_prefix("X-Instructions: ")?.parse().ok());
            assert!(count > Some(1000_u64), "{reply}");
            let header = "X-Metered-Instructions: ";
            let metered = lines.find_map(|line| line.strip_prefix(header)?.parse().ok());
            assert!(metered > count, "{reply}");
            (
                reply[9..12].to_owned(),
                reply.split_once("\r\n\r\n").unwrap().1.to_owned(),
            )
        };
        for (body, status, output) in [
            ("one", "200", "one"),
            ("fail", "500", ""),
            ("two", "200", "two"),
        ] {
            assert_eq!(post(body), (status.into(), output.into()));
        }
        runner.kill().unwrap();
        runner.wait().unwrap();
    });
}
