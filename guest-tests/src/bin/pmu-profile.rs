//! Marks 1,000 PMIs or exits, or the whole of a command, for `cargo lab run --profile`.

use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, thread};

use tallyvm_guest_tests::pmu::cost::{BRANCHES, EXITS, PERIOD};
use tallyvm_guest_tests::pmu::event::{self, Event};
use tallyvm_guest_tests::pmu::meter::{Reading, profiled};
use tallyvm_guest_tests::pmu::workload::{known_exits, known_loop};

fn main() -> ExitCode {
    let pmis = || known_loop(BRANCHES);
    let (event, work): (_, fn()) = match env::args().nth(1).as_deref() {
        Some("branches") => (Event::user_branches(PERIOD), pmis),
        Some("cycles") => (Event::in_user_mode(event::CYCLES, 2 * PERIOD), pmis),
        Some("exits") => (Event::user_branches(0), || known_exits(EXITS)),
        Some("command") if let Some(program) = env::args().nth(2) => {
            return profile_command(Command::new(program).args(env::args().skip(3)));
        }
        _ => {
            eprintln!("usage: pmu-profile branches|cycles|exits|command PROGRAM ARGS...");
            return ExitCode::FAILURE;
        }
    };
    // A guest is still tidying up after its boot.
    thread::sleep(Duration::from_millis(300));
    event.during(|| {
        // The first run takes the page faults.
        work();
        profiled(work);
    });
    ExitCode::SUCCESS
}

/// The meter and the profile are one CPU's, so the host should have no other.
fn profile_command(command: &mut Command) -> ExitCode {
    let before = Reading::now();
    let status = profiled(|| command.status());
    let cost = Reading::now() - before;
    eprintln!("{} instructions, {} exits", cost.instructions, cost.exits);
    match status {
        Ok(status) if status.success() => ExitCode::SUCCESS,
        failure => {
            eprintln!("pmu-profile: the command failed: {failure:?}");
            ExitCode::FAILURE
        }
    }
}
