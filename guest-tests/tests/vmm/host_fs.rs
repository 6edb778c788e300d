//! With `--host-fs`, what works in the user's shell works in the guest.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use tallyvm_guest_tests::{Host, Ran, in_lab, on_host, sh};

use crate::amd;
use crate::shell::{USER, sh_as_user};

#[test]
fn a_script_keeps_its_user_environment_and_directory_and_writes_only_there() {
    on_host(amd().lab_only(), || {
        let script = r#"echo "$(id -u):$(id -g) $(umask) $PWD $GREETING $(helper)"
            echo result > result; echo error > /dev/stderr
            echo lost > /tmp/lost; echo changed > /tmp/old; cat /tmp/old"#;
        fs::write("script", script).unwrap();
        sh(
            r#"mkdir /tmp/tools; printf '#!/bin/sh\necho helped' > /tmp/tools/helper
            chmod +x script /tmp/tools/helper; echo old > /tmp/old; chmod 666 /tmp/old"#,
        )
        .output();
        let run =
            "umask 027; PATH=/tmp/tools:$PATH GREETING='a b' tallyvm run --host-fs -- ./script";
        let expected = format!("{USER}:{USER} 0027 /work a b helped\nchanged\n");
        sh_as_user(run).gives(0, &expected, "error\n");
        let result = format!("{USER} 640\nold\n");
        sh("stat -c '%u %a' result; cat /tmp/old; test ! -e /tmp/lost").gives(0, &result, "");

        let outputs = "--out here --out ../tmp/new/ -- touch here /tmp/new/there";
        sh_as_user(&format!(
            "tallyvm run --host-fs {outputs} && ls here /tmp/new/there"
        ))
        .gives(0, "/tmp/new/there\nhere\n", "");
        sh("tallyvm run --host-fs --file /tmp/old -- true").says(125, &["do not copy /tmp/old"]);
        sh("tallyvm run --host-fs -- absent").says(127, &["program not found"]);
        sh("cd /; tallyvm run --host-fs -- touch new && test ! -e new")
            .says(0, &["nothing that the program writes is kept"]);
    });
}

#[test]
fn debians_python_imports_reads_and_writes() {
    const PYTHON: &str = "/usr/bin/python3";
    const SCRIPT: &str = "import json, pathlib
total = sum(sum(json.loads(it.read_text())) for it in pathlib.Path('data/in').iterdir())
pathlib.Path('out').mkdir()
pathlib.Path('out/total').write_text(str(total))";
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("python-library");
    if !in_lab() {
        let find = "import os, sys; open(sys.argv[1], 'w').write(os.path.dirname(os.__file__))";
        Ran::of(Command::new(PYTHON).args(["-c", find]).arg(&library)).output();
    }
    let directory = fs::read_to_string(&library).unwrap();
    let host = Host::patched().file(PYTHON).file(directory).file(&library);
    on_host(host, || {
        fs::write("w.py", SCRIPT).unwrap();
        sh("mkdir -p data/in; echo [1, 2] > data/in/a; echo [39] > data/in/b").output();
        let copied_in = sh(&format!("tallyvm run --file w.py -- {PYTHON} w.py"));
        assert!(copied_in.stderr.ends_with("--host-fs\n"), "{copied_in:#?}");

        let stat = "tallyvm stat --host-fs --json -e instructions:u";
        let report = sh(&format!("{stat} -- {PYTHON} w.py")).output();
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        assert!(
            report["events"][0]["mean"].as_f64().unwrap() > 1e7,
            "{report}"
        );
        assert_eq!(fs::read_to_string("out/total").unwrap(), "42");
    });
}

/// Its tests need a fixture, Cargo's variables, the package's program, a temporary directory and
/// localhost.
const CRATE_TESTS: &str = r#"
use std::{env, fs, net, process};
#[test] fn fixture() { assert_eq!(fs::read("tests/fixture").unwrap(), b"data"); }
#[test] fn variable() { assert_eq!(env::var("CARGO_PKG_NAME").unwrap(), "ordinary"); }
#[test] fn program() {
    assert_eq!(process::Command::new(env!("CARGO_BIN_EXE_ordinary")).output().unwrap().stdout, b"hi");
}
#[test] fn scratch() { fs::write(env::temp_dir().join("scratch"), "x").unwrap(); }
#[test] fn localhost() {
    let server = net::TcpListener::bind("localhost:0").unwrap();
    net::TcpStream::connect(server.local_addr().unwrap()).unwrap();
}
#[test] fn filtered_out() { panic!(); }
"#;

/// Has Cargo build the crate, and call a runner that writes down how it was called.
fn record_cargos_call(package: &Path) {
    fs::create_dir_all(package.join("src")).unwrap();
    fs::create_dir_all(package.join("tests")).unwrap();
    let runner = r#"printf '%s\0' "$PWD" "$@" > call; env -0 > variables"#;
    for (name, text) in [
        (
            "Cargo.toml",
            "[package]\nname = 'ordinary'\nedition = '2024'\n[workspace]",
        ),
        ("src/main.rs", r#"fn main() { print!("hi"); }"#),
        ("tests/all.rs", CRATE_TESTS),
        ("tests/fixture", "data"),
        ("runner", runner),
    ] {
        fs::write(package.join(name), text).unwrap();
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["test", "--release", "--target-dir=target", "--test=all"]);
    cargo.args(["--", "--skip", "filtered_out"]);
    cargo.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "sh runner");
    Ran::of(cargo.env_remove("TMPDIR").current_dir(package)).succeeds();
}

#[test]
fn it_can_be_cargos_runner() {
    let package = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ordinary");
    if !in_lab() {
        record_cargos_call(&package);
    }
    on_host(amd().lab_only().file(&package), || {
        let words = |name| {
            let bytes = fs::read(package.join(name)).unwrap();
            let words = bytes.strip_suffix(&[0]).unwrap().split(|&byte| byte == 0);
            Vec::from_iter(words.map(|word| OsStr::from_bytes(word).to_owned()))
        };
        let call = words("call");
        let kernel = std::env::var_os("TALLYVM_KERNEL").unwrap();
        let mut runner = Command::new("env");
        runner.arg("-i").args(words("variables")).arg("PATH=/bin");
        runner
            .args(["tallyvm", "run", "--host-fs", "--kernel"])
            .arg(kernel);
        runner.arg("--").args(&call[1..]).current_dir(&call[0]);
        let output = Ran::of(&mut runner).output();
        assert!(output.contains("5 passed; 0 failed"), "{output}");
    });
}
