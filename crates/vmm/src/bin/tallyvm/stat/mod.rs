//! `tallyvm stat`.

mod baseline;
mod report;

use std::io::{self, Write};

use rustix::fs::SeekFrom;
use tallyvm::{Command, Error, Result, Vm};

use crate::args::Stat;
use crate::destination::Destination;
use crate::{REGRESSED, launch, notify};
use report::Report;

/// They fit in the counters of every supported processor, so none has to take turns.
const DEFAULT_EVENTS: [&str; 8] = [
    "instructions:u",
    "instructions:k",
    "cycles",
    "branches",
    "branch-misses",
    "task-clock",
    "page-faults",
    "context-switches",
];

/// Returns the exit code.
pub fn run(arguments: &Stat) -> Result<u8> {
    let baseline = arguments
        .baseline
        .as_deref()
        .map(baseline::read)
        .transpose()?;
    let events = match (&arguments.event[..], &baseline) {
        ([], Some(baseline)) => baseline.events.iter().map(|it| it.event.clone()).collect(),
        ([], None) => DEFAULT_EVENTS.map(String::from).into(),
        (events, _) => events.to_vec(),
    };
    let limits = (baseline.as_ref()).map(|it| baseline::limits(it, &events, &arguments.threshold));
    let limits = limits.transpose()?.unwrap_or_default();
    let save = arguments
        .save
        .as_deref()
        .map(Destination::new)
        .transpose()?;

    let (repeat, is_json) = (arguments.repeat, arguments.json);
    let mut report = Report::new(&arguments.run.program, &events);
    let command = launch::command(&arguments.run)?.events(events);
    let command = command.merge_stderr(is_json || launch::outputs_are_one_file());
    launch::with_program(&arguments.run, command, true, move |vm, command| {
        let code = measure(vm, command, repeat, is_json, &mut report)?;
        if let (0, Some(baseline)) = (code, &baseline) {
            report.compare(baseline);
        }
        match is_json {
            true => io::stdout().write_all(report.json().as_bytes()),
            false => io::stderr().write_all(report.table().as_bytes()),
        }
        .map_err(|cause| Error::Config(format!("cannot print the counts: {cause}")))?;
        if code != 0 {
            return Ok(code);
        }
        let regressions = baseline::regressions(&report, &limits);
        if !regressions.is_empty() {
            regressions.into_iter().for_each(notify);
            return Ok(REGRESSED);
        }
        save.map(|it| it.write(|file| file.write_all(report.json().as_bytes())))
            .transpose()?;
        Ok(0)
    })
}

/// Stops at the first run that fails, and returns its exit code.
fn measure(vm: &Vm, command: &Command, runs: u32, is_json: bool, to: &mut Report) -> Result<u8> {
    let input_start = rustix::fs::seek(io::stdin(), SeekFrom::Current(0));
    for _ in 0..runs {
        _ = input_start.map(|start| rustix::fs::seek(io::stdin(), SeekFrom::Start(start)));
        let (code, output) = match is_json {
            true => launch::pass_through(vm, command, io::stderr())?,
            false => launch::pass_through(vm, command, io::stdout())?,
        };
        to.add(&output.counts);
        if code != 0 {
            return Ok(code);
        }
    }
    Ok(0)
}
