//! The `tallyvm` command.

mod args;
mod destination;
mod devices;
mod doctor;
mod firecracker;
mod job;
mod launch;
mod limits;
mod manual;
mod overlap;
mod record;
mod remedy;
mod run;
mod sandbox;
mod signals;
mod stat;
mod statistics;
mod streams;
mod supervisor;
mod terminal;

use std::fmt::Display;
use std::io::{self, Write};
use std::panic;
use std::process::ExitCode;

use clap::Parser;
use tallyvm::Error;

use args::Command;
use streams::Blocking;

/// A count has passed its threshold.
const REGRESSED: u8 = 123;
// The codes of `timeout`, `env` and the shells.
const TIMED_OUT: u8 = 124;
const FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[global_allocator]
static ALLOCATOR: limits::Allocator = limits::Allocator;

/// Takes the place of glibc's, which parses `/proc/self/maps`: a tenth of the way to the API's socket.
/// Rust's runtime asks only so that it can name a stack overflow, which is a plain `SIGSEGV` without.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
// SAFETY: the signature is glibc's, and its callers must expect an error.
#[unsafe(no_mangle)]
extern "C" fn pthread_getattr_np(_: libc::pthread_t, _: *mut libc::pthread_attr_t) -> libc::c_int {
    libc::ENOSYS
}

fn main() -> ExitCode {
    sandbox::report_violations();
    limits::survive_file_size_limit();
    if firecracker::is_meant() {
        return panic::catch_unwind(firecracker::main)
            .unwrap_or(FAILED)
            .into();
    }
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(usage) => {
            _ = usage.print();
            return if usage.use_stderr() { FAILED } else { 0 }.into();
        }
    };
    let result = panic::catch_unwind(|| match command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Stat(arguments) => stat::run(&arguments),
        Command::Record(arguments) => record::run(&arguments),
        Command::Doctor { json } => Ok(doctor::report(json)),
        Command::Completions { shell } => manual::print_completions(shell),
        Command::Manual { directory } => manual::write_pages(&directory),
    });
    (result.map_or(FAILED, |code| code.unwrap_or_else(|error| fail(&error)))).into()
}

fn fail(error: &Error) -> u8 {
    notify(remedy::with_flags(error));
    match error {
        Error::ProgramNotFound(_) => NOT_FOUND,
        Error::ProgramCannotRun { .. } => CANNOT_RUN,
        _ => FAILED,
    }
}

fn describe(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(source) => format!("{error}: {}", describe(source)),
        None => error.to_string(),
    }
}

/// Unlike `eprintln!`, this does not panic when nobody is listening.
fn notify(message: impl Display) {
    _ = Blocking::new(io::stderr()).write_all(format!("tallyvm: {message}\n").as_bytes());
}
