//! What a guest's PMU costs in each mode. `docs/benchmarks.md` is the manual.
//!
//! `bench-runner` measures the host that it runs on ([`native`]), by starting `bench-probe` there
//! and in a guest of each mode. On an unfit machine it runs itself on the lab's hosts ([`lab`]).

pub mod benchmarks;
pub mod beside;
pub mod child;
pub mod figure;
pub mod gauge;
pub mod host;
pub mod lab;
pub mod mode;
pub mod native;
pub mod progress;
pub mod recording;
pub mod report;
pub mod results;
pub mod site;
pub mod test_suite;
pub mod tools;
