//! Prints, as JSON, what a PMI and an exit cost on the simulated system that it runs on.
//! With `exits` it needs no PMU, and prints only those.

use tallyvm_guest_tests::pmu::cost::{Costs, idle_exits};

fn main() {
    let json = match std::env::args().nth(1).as_deref() {
        Some("exits") => serde_json::to_string(&idle_exits()),
        _ => serde_json::to_string(&Costs::measure()),
    };
    println!("{}", json.unwrap());
}
