//! A vCPU's leaving its CPU and coming back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tallyvm_guest_tests::pmu::event::Event;
use tallyvm_guest_tests::pmu::with_priority_on;

use super::Benchmark;
use crate::figure::{Figure, Sample};
use crate::gauge::Gauge;
use crate::mode::Mode;
use crate::site::Site;

const TABLE: &str = "One switch away and one back";
/// Far shorter than a timer tick, so that the median gap is a switch.
const NAP: Duration = Duration::from_micros(200);
const GAPS: usize = 101;
/// More cycles than reading the gauge takes, and fewer than two switches.
const SHORTEST_GAP: u64 = 1500;

pub const BENCHMARK: Benchmark = Benchmark {
    title: "A context switch",
    method: "A real-time thread of the host wakes every 200 µs on the guest's CPU, and sleeps again at \
        once. The guest spins, and measures the gaps in its own running. A gap has the host's timer \
        interrupt in it too.",
    modes: Mode::GUESTS,
    run_on_host,
    ..Benchmark::new("switch", measure)
};

fn run_on_host(site: &Site) -> Result<Vec<Figure>> {
    let has_ended = AtomicBool::new(false);
    let nap = || {
        while !has_ended.load(Ordering::Relaxed) {
            thread::sleep(NAP);
        }
    };
    let cpu = site.cpu;
    thread::scope(|scope| {
        scope.spawn(|| with_priority_on(cpu, nap));
        let figures = site.run_probe();
        has_ended.store(true, Ordering::Relaxed);
        figures
    })
}

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let idle = gaps(gauge)?;
    let counting = match gauge.mode {
        Mode::NoPmu => gaps(gauge),
        _ => Event::user_branches(0).during(|| gaps(gauge)),
    };
    Ok(vec![
        Figure::new(TABLE, "PMU idle", idle),
        Figure::new(TABLE, "counting", counting?),
    ])
}

/// A gap may fall between the instruments of one stamp, so each sample spans a stamp more on either side.
fn gaps(gauge: &Gauge) -> Result<Vec<Sample>> {
    let next = |shortest: u64| {
        let mut outer = gauge.now();
        let mut inner = gauge.now();
        loop {
            let now = gauge.now();
            if now.cycles - inner.cycles >= shortest {
                return gauge.now() - outer;
            }
            (outer, inner) = (inner, now);
        }
    };
    let own = Sample::median(&gauge.collect(|| Ok(next(0)))?);
    Ok((0..GAPS).map(|_| next(SHORTEST_GAP) - &own).collect())
}
