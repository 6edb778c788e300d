//! Runs one benchmark on the system that it is started on, and prints the figures as JSON.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use tallyvm_bench::benchmarks;
use tallyvm_bench::gauge::Gauge;
use tallyvm_bench::mode::Mode;
use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_guest_tests::spin;

/// Time for the work that a boot leaves behind, and for KVM to notice that the PMU is idle.
const SETTLING: Duration = Duration::from_millis(300);

/// A part of `cargo bench`, which starts it on the host and in each guest.
#[derive(Parser)]
struct Arguments {
    benchmark: String,
    mode: Mode,
    cpu: usize,
}

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1));
    if let Some((first, rest)) = words.split_first()
        && first == spin::FLAG
    {
        return spin::work(rest);
    }
    let arguments = Arguments::parse();
    let benchmark = benchmarks::named(&arguments.benchmark).context("no such benchmark")?;
    pin_thread(0, arguments.cpu);
    thread::sleep(SETTLING);
    let figures = (benchmark.measure)(&Gauge::new(arguments.mode)?)?;
    println!("{}", serde_json::to_string(&figures)?);
    Ok(())
}
