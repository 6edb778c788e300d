//! Marks 1,000 PMIs or exits for `cargo lab run --profile`.

use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use tallyvm_guest_tests::pmu::cost::{BRANCHES, EXITS, PERIOD};
use tallyvm_guest_tests::pmu::event::{self, Event};
use tallyvm_guest_tests::pmu::meter::profiled;
use tallyvm_guest_tests::pmu::workload::{known_exits, known_loop};

fn main() -> ExitCode {
    let pmis = || known_loop(BRANCHES);
    let (event, work): (_, fn()) = match env::args().nth(1).as_deref() {
        Some("branches") => (Event::user_branches(PERIOD), pmis),
        Some("cycles") => (Event::in_user_mode(event::CYCLES, 2 * PERIOD), pmis),
        Some("exits") => (Event::user_branches(0), || known_exits(EXITS)),
        _ => {
            eprintln!("usage: pmu-profile branches|cycles|exits");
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
