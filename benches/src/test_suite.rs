//! `cargo test`, for a result file that also says whether the tests pass on its machine.

use std::io::{self, BufRead, BufReader};
use std::process::Command;

use anyhow::{Context, Result};

use crate::results::Tests;

/// Enough for every test's verdict and some failures, and well below a result file's limit.
const MAX_LINES: usize = 2000;
const MAX_LINE_LENGTH: usize = 200;

/// Runs all tests of the checkout, and shows their output meanwhile.
pub fn run() -> Result<Tests> {
    let (reader, writer) = io::pipe()?;
    let mut cargo = Command::new(env!("CARGO"))
        .args(["test", "--workspace", "--no-fail-fast", "--color=never"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()
        .context("cannot run cargo")?;
    let mut output = Vec::new();
    for line in BufReader::new(reader).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        eprintln!("{line}");
        if output.len() < MAX_LINES || line.starts_with("test ") {
            output.push(line.chars().take(MAX_LINE_LENGTH).collect());
        }
    }
    Ok(Tests {
        passed: cargo.wait()?.success(),
        output,
    })
}
