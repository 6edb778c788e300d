//! Compiles this crate a second time, as the static executable that the library embeds.
//!
//! Stable Cargo cannot depend on an executable, so this script calls rustc: once for the protocol,
//! and once for the agent. That rules out crates from a registry, because Cargo does not tell a
//! build script where their sources are. A nested Cargo is no way around this. It sees neither the
//! user's lock file nor, in general, their configuration, so it would choose other versions, and
//! fail in a vendored build.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(executable)");
    let protocol = format!("{}/src/lib.rs", variable("DEP_TALLYVM_PROTOCOL_DIRECTORY"));
    compile(&[
        &protocol,
        "--crate-type=rlib",
        "--crate-name=tallyvm_protocol",
    ]);
    compile(&[
        "src/lib.rs",
        "--crate-type=bin",
        "--crate-name=agent",
        "--extern=tallyvm_protocol",
        "-Clto",
    ]);
}

fn variable(name: &str) -> String {
    env::var(name).expect("Cargo sets this for build scripts")
}

fn compile(arguments: &[&str]) {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(arguments)
        .args(["--edition=2024", "--cfg=executable", "--cap-lints=allow"])
        .args(["-Copt-level=s", "-Ccodegen-units=1"])
        .args(["-Cpanic=abort", "-Cstrip=symbols"])
        .args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static"])
        .args(["--target", &variable("TARGET")])
        .args([
            "--out-dir",
            &variable("OUT_DIR"),
            "-L",
            &variable("OUT_DIR"),
        ]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(
        rustc.status().expect("rustc runs").success(),
        "cannot build the guest agent; linking it needs the static C library \
         (libc6-dev on Debian, glibc-static on Fedora)"
    );
}
