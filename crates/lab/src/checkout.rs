//! The checkout that the lab was built from, and Cargo in it.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::tool::Tool;

/// The checkout that this crate was built from.
pub fn checkout() -> &'static Path {
    let mut ancestors = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    ancestors.nth(2).expect("this crate is crates/lab")
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(checkout());
    cargo
}

/// Runs Cargo with our own standard streams, so that the user sees it work.
pub fn run_visibly(cargo: &mut Command) -> Result<()> {
    let status = cargo.signal_when_orphaned(Signal::TERM).status();
    let status = status.context("cannot run cargo")?;
    ensure!(status.success(), "cargo ended with {status}");
    Ok(())
}
