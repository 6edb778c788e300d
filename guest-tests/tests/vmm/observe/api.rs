//! The routes and `tallyvm top`, on a clone in the sandbox.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Command;

use tallyvm::ObserverScope;
use tallyvm::observe::Report;
use tallyvm_guest_tests::{on_host, sh};

use super::{last_named, start_observed};
use crate::firecracker::client::play;
use crate::intel;
use crate::library::{ask, script, shell_guest};
use crate::snapshots::sampling::restore_in_new_process;
use crate::terminal::{open_terminal, resize, settings};

const COPIER: &str = "touch begun; exec /bin/busybox dd if=/dev/zero of=/dev/null bs=4k";

/// Waits for a table on a terminal of this width, and presses `q`. Returns the table's titles.
fn titles_on_a_terminal(columns: u16) -> String {
    let (screen, terminal) = open_terminal();
    resize(&terminal, 12, columns);
    let before = settings(&terminal);
    let mut top = Command::new("tallyvm");
    top.args("top --api-sock api --delay 25ms".split(' '));
    top.stdin(terminal.try_clone().unwrap());
    let mut top = top.stdout(terminal.try_clone().unwrap()).spawn().unwrap();

    let screen = File::from(screen);
    let mut lines = BufReader::new(&screen).lines().map(Result::unwrap);
    let mut frame = Vec::new();
    while !frame
        .last()
        .is_some_and(|line: &String| line.contains("busybox"))
    {
        frame.push(lines.next().unwrap());
    }
    println!("{frame:#?}");
    write!(&screen, "q").unwrap();
    assert!(top.wait().unwrap().success());
    assert_eq!(settings(&terminal), before);
    let titles = frame
        .iter()
        .find_map(|line| line.strip_suffix("NAME\x1b[K"));
    Vec::from_iter(titles.unwrap().split_whitespace()).join(" ")
}

#[test]
fn top_names_a_program_that_was_running_and_leaves_the_guest_as_it_found_it() {
    on_host(intel(), || {
        // A snapshot of an observed guest has no trace of that.
        let vm = start_observed(shell_guest().program("busybox"), ObserverScope::Syscalls);
        vm.launch(&script(COPIER)).unwrap();
        ask(
            &vm,
            "until test -e begun; do sleep 0.001; done; sleep 0.002",
        );
        vm.pause().unwrap();
        vm.snapshot("state", "memory").unwrap();
        drop(vm);
        let mut clone = restore_in_new_process("api", r#""resume_vm": true"#);
        let api = Path::new("api");

        let table = sh("tallyvm top --api-sock api --delay 45ms --flamegraph top.svg").output();
        assert!(
            fs::read_to_string("top.svg")
                .unwrap()
                .contains("<title>busybox (")
        );
        print!("{table}");
        let first = table.lines().skip_while(|it| !it.contains("NAME")).nth(1);
        assert!(first.is_some_and(|row| row.ends_with("  busybox")));
        assert_eq!(titles_on_a_terminal(40), "ID %CPU THR CALLS/s");
        assert!(titles_on_a_terminal(120).ends_with("READS/s WRITES/s BUSIEST CALL"));
        play(
            api,
            r#"GET /observer => 200 null
            PUT /observer {"syscall": true} => 400 syscall
            PUT /observer {"syscalls": true} => 204"#,
        );

        let lines = sh("tallyvm top --api-sock api --json -n 2 --delay 5ms").output();
        let reads = Vec::from_iter(lines.lines().map(|line| {
            let report: Report = serde_json::from_str(line).unwrap();
            let input = last_named(&report, "busybox").descriptors[0];
            assert_eq!(
                (input.fd, input.requested_read_bytes),
                (0, 4096 * input.reads)
            );
            input.reads
        }));
        assert!(matches!(reads[..], [first, second] if first < second));
        play(
            api,
            r#"GET /observer => 200 busybox
            DELETE /observer => 204
            GET /observer => 200 null"#,
        );

        clone.kill().unwrap();
        clone.wait().unwrap();
        sh("tallyvm top --api-sock api").says(125, &["cannot watch api", "is running"]);
    });
}
