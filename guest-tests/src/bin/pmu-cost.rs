//! Prints, as JSON, what a PMI and an exit cost on the simulated system that it runs on.

use tallyvm_guest_tests::pmu::cost::Costs;

fn main() {
    println!("{}", serde_json::to_string(&Costs::measure()).unwrap());
}
