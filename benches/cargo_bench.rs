//! `cargo bench`: hands over to the runner, which is a program of its own so that it can be tested.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let (from_cargo, arguments): (Vec<_>, Vec<_>) =
        env::args_os().skip(1).partition(|word| word == "--bench");
    // `cargo test --all-targets` comes here too.
    if from_cargo.is_empty() {
        return Ok(());
    }
    let mut runner = Command::new(env!("CARGO_BIN_EXE_bench-runner"));
    let results = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("bench");
    runner.arg("--directory").arg(results).args(arguments);
    // Cargo has moved to this package, but the user's paths are relative to their shell.
    if let Some(directory) = env::var_os("PWD").filter(|path| Path::new(path).is_dir()) {
        runner.current_dir(directory);
    }
    Err(runner.exec()).context("cannot start the runner")
}
