//! A program's variables, user, directory and files, and that none of them adds to its counts.

use std::fs;

use tallyvm::{Command, TerminalSize};
use tallyvm_guest_tests::{Host, on_host, sh};

use crate::amd;
use crate::c_programs::compile;
use crate::library::{shell_guest, start};

#[test]
fn variables_user_and_directory_are_as_for_docker() {
    on_host(amd(), || {
        let flags =
            "--env A=1=2 --env B --env UNSET --user nobody --workdir /app --file data --out made";
        let script = r#"echo $A $B ${UNSET-unset} $HOME $PWD $(id -u):$(id -g) > /dev/stdout
            cp data made"#;
        sh(&format!(
            "echo x > data; B=host tallyvm run {flags} -- sh -c '{script}'; cat made"
        ))
        .gives(0, "1=2 host unset /nonexistent /app 65534:65534\nx\n", "");
        sh("tallyvm run --user bob -- true").says(126, &["/etc/passwd has no user \"bob\""]);
    });
}

#[test]
fn trees_go_in_and_come_back_whatever_their_names() {
    on_host(amd(), || {
        sh(r#"set -e; odd=$(printf 'caf\351'); mkdir "$odd"; cd "$odd"
            mkdir -p data/in/empty other back; echo a > data/in/a.txt; echo b > "data/$odd"
            ln -s in/a.txt data/link; printf '#!/bin/sh\necho ran' > data/tool; chmod +x data/tool
            echo c > other/c.txt; touch -d @1000000 other/c.txt; echo old > back/old
            tallyvm run --file data --file other/c.txt --out out --out back -- sh -c '
                cat c.txt other/c.txt; stat -c %Y c.txt; data/tool; cp -a data out; echo new > back/new'
            diff -r data out; test -L out/link; test -d out/in/empty; test -x out/tool; cat back/*
            tallyvm run --share . -- cat "data/$odd""#)
        .gives(0, "c\nc\n1000000\nran\nnew\nold\nb\n", "");
        sh("mkdir in; echo a > in/x; tallyvm run --file in/x --out in/x -- sed -i s/a/b/ x; cat in/x")
            .gives(0, "b\n", "");
        sh("tallyvm run -- cat absent").gives(
            1,
            "",
            "cat: can't open 'absent': No such file or directory\ntallyvm: the guest has only the \
             files that were copied in; if the program needs more, add them with --file, or give \
             it all of yours with --host-fs\n",
        );
    });
}

#[test]
fn other_signals_reach_the_program_and_end_nothing() {
    on_host(amd(), || {
        let program = r#"trap "echo usr1" USR1; trap "echo quit; exit 3" QUIT; echo up
            while :; do sleep 0.1 & wait; done"#;
        fs::write("program", program).unwrap();
        // A shell would have its background jobs ignore SIGQUIT, so the sender is the one there.
        let script = r#"mkfifo lines
            (read line; kill -USR1 $$; read line; echo $line; kill -QUIT $$; cat) < lines &
            exec tallyvm run --file program -- sh program > lines 2> /dev/null"#;
        sh(script).gives(3, "usr1\nquit\n", "");
    });
}

#[test]
fn the_library_gives_a_terminal_and_a_user() {
    on_host(amd(), || {
        let vm = start(shell_guest());
        let size = TerminalSize {
            rows: 5,
            columns: 7,
        };
        let command = Command::new("sh").args(["-c", "stty size; id -u >&2; wc -c"]);
        let output = vm.run(&command.terminal(size).user("7:8")).unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "5 7\r\n7\r\n0\r\n");
    });
}

/// The mean of `instructions:u` under `tallyvm stat` with these arguments.
pub fn user_instructions(arguments: &str) -> f64 {
    let report = sh(&format!(
        "tallyvm stat --json -e instructions:u {arguments}"
    ))
    .output();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    report["events"][0]["mean"].as_f64().unwrap()
}

pub const SUMMING: &str =
    "volatile long sum; int main() { for (int i = 0; i < 2000000; i++) sum += i; }";

#[test]
fn no_setting_adds_to_the_counts() {
    let program = compile("summing", SUMMING);
    on_host(Host::patched().file(&program), || {
        fs::copy(&program, "summing").unwrap();
        let copied_in = user_instructions("-- ./summing");
        assert!(copied_in > 1e7, "{copied_in}");
        for flags in [
            "--share .",
            "--host-fs",
            "--env A=b --user nobody --workdir /app --tty",
        ] {
            let count = user_instructions(&format!("{flags} -- ./summing"));
            let difference = (count / copied_in - 1.0).abs();
            assert!(difference < 0.001, "{flags}: {count}, not {copied_in}");
        }
    });
}
