//! A signal, a timeout or a closed pipe ends a measurement, and keeps what it has found.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal};
use tallyvm_guest_tests::{on_host, sh};

use crate::amd;
use crate::c_programs::compile;

/// It never ends by itself. With an argument it ignores SIGTERM.
const SERVER: &str = r#"
#include <signal.h>
#include <stdio.h>
#include <time.h>

__attribute__((noinline)) void serve(void) {
    for (clock_t start = clock(); clock() - start < CLOCKS_PER_SEC / 10;)
        for (volatile int turn = 0; turn < 100000; turn++);
}

int main(int count, char **words) {
    if (count > 1) signal(SIGTERM, SIG_IGN);
    for (;;) {
        serve();
        puts("served");
        fflush(stdout);
    }
}"#;

const RECORD: &str = "record -e cpu-clock --folded stacks";

#[track_caller]
fn take_profile() {
    for file in ["stacks", "flamegraph.svg"] {
        assert!(fs::read_to_string(file).unwrap().contains("serve"));
    }
    sh("rm stacks flamegraph.svg perf.data").output();
}

/// Signals it once the program is at work. Returns what it said.
fn interrupt(arguments: &str, signal: Signal) -> String {
    let mut command = Command::new("tallyvm");
    command.args(arguments.split(' '));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "served");
    rustix::process::kill_process(Pid::from_child(&child), signal).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(signal.as_raw()), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_server_can_be_profiled_and_counted() {
    let server = compile("server", SERVER);
    on_host(amd().file(&server), || {
        fs::copy(&server, "daemon").unwrap();
        for signal in [Signal::INT, Signal::HUP] {
            interrupt(&format!("{RECORD} -- ./daemon"), signal);
            take_profile();
        }
        let said = interrupt(&format!("{RECORD} -- ./daemon deaf"), Signal::TERM);
        assert!(said.contains("so it is killed"), "{said}");
        take_profile();

        let timed_out = sh(&format!("tallyvm {RECORD} --timeout 8s -- ./daemon"));
        assert_eq!(timed_out.code, Some(124), "{timed_out:#?}");
        take_profile();
        sh(&format!("tallyvm {RECORD} -- ./daemon | head -1")).succeeds();
        take_profile();

        // Counts that stop half way are shown, and are no baseline.
        let said = interrupt("stat -e task-clock --save base -- ./daemon", Signal::INT);
        assert!(said.contains("task-clock"), "{said}");
        assert!(!fs::exists("base").unwrap());
    });
}
