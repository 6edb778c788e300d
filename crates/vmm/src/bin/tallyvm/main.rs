//! The `tallyvm` command.

mod args;
mod destination;
mod devices;
mod doctor;
mod environment;
mod exit_code;
mod firecracker;
mod guest_kernel;
mod images;
mod job;
mod launch;
mod limits;
mod list;
mod manual;
mod missing_file;
mod notify;
mod observation;
mod outside_profile;
mod overlap;
mod record;
mod refusals;
mod remedy;
mod run;
mod sandbox;
mod signals;
mod stat;
mod statistics;
mod streams;
mod supervisor;
mod terminal;
mod top;
mod verify;

use std::panic;
use std::process::ExitCode;

use clap::Parser;

use args::Command;
use exit_code::{FAILED, fail};

#[global_allocator]
static ALLOCATOR: limits::Allocator = limits::Allocator;

fn main() -> ExitCode {
    sandbox::report_violations();
    limits::survive_file_size_limit();
    if firecracker::is_requested() {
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
    panic::catch_unwind(|| execute(command))
        .map_or(FAILED, |code| code.unwrap_or_else(|error| fail(&error)))
        .into()
}

/// Returns the exit code.
fn execute(mut command: Command) -> tallyvm::Result<u8> {
    command.split_events();
    if let Some(arguments) = command.run_mut() {
        images::resolve(arguments)?;
    }
    match command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Stat(arguments) => stat::run(&arguments),
        Command::Record(arguments) => record::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::List { word } => list::run(word.as_deref()),
        Command::Image(action) => images::run(&action),
        Command::Doctor(it) if it.witness => Ok(verify::serve()),
        Command::Doctor(it) if it.verify => verify::run(&it.report, it.repeat, it.json),
        Command::Doctor(it) => Ok(doctor::report(it.json)),
        Command::Completions { shell } => manual::print_completions(shell),
        Command::Manual { directory } => manual::write_pages(&directory),
    }
}
