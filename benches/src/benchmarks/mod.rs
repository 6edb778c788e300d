//! The benchmarks. A new one is a file here with a `BENCHMARK`, which [`ALL`] lists.

mod benchmark;
mod call_tree;
mod density;
mod exit;
mod four_events;
mod latency;
mod lbr;
mod msr;
mod nginx;
mod observer;
mod pmi;
mod published;
mod rfc;
mod spin;
mod switch;
mod unwinding;

pub use benchmark::{Benchmark, WITH_LBR};
pub use published::Published;

use crate::mode::Mode;

/// Every benchmark, in the order of the report.
pub const ALL: &[&Benchmark] = &[
    &msr::BENCHMARK,
    &msr::WITH_SELECTORS,
    &pmi::BENCHMARK,
    &exit::BENCHMARK,
    &call_tree::BENCHMARK,
    &unwinding::BENCHMARK,
    &nginx::BENCHMARK,
    &lbr::BENCHMARK,
    &rfc::BENCHMARK,
    &rfc::WITH_FILTER,
    &rfc::WITH_SELECTORS,
    &four_events::BENCHMARK,
    &latency::BENCHMARK,
    &switch::BENCHMARK,
    &density::BENCHMARK,
    &observer::BENCHMARK,
    &spin::BENCHMARK,
    &spin::WITHOUT_PV,
];

/// One benchmark in one mode.
pub type Step = (&'static Benchmark, Mode);

/// Every benchmark in every mode that applies.
pub fn steps() -> impl Iterator<Item = Step> {
    ALL.iter()
        .flat_map(|&benchmark| benchmark.modes.iter().map(move |&mode| (benchmark, mode)))
}

/// The benchmark of that name.
pub fn named(name: &str) -> Option<&'static Benchmark> {
    ALL.iter().copied().find(|benchmark| benchmark.name == name)
}
