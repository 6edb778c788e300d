//! What a PMI and an ordinary exit cost, by the simulator's meter.

use std::arch::x86_64::__cpuid;
use std::fs;
use std::hint::black_box;

use serde::{Deserialize, Serialize};

use super::access::AccessExits;
use super::event::Event;
use super::meter::Reading;
use super::workload::known_loop;

/// The branches of the thesis' program A.1.
pub const BRANCHES: u64 = 100_000;
/// Its branches for each PMI.
pub const PERIOD: u64 = 100;
/// The CPUID instructions in [`Costs::exits`].
pub const EXITS: u64 = 1000;
/// Each reading is the median of this many runs.
pub const RUNS: usize = 5;

/// Meter readings from one system, bare metal or guest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Costs {
    /// Program A.1 with a period that it never reaches.
    pub counting: Reading,
    /// Program A.1 with a PMI every [`PERIOD`] branches.
    pub sampling: Reading,
    /// How often the system's own NMI handler ran, in all [`RUNS`] runs of `sampling`.
    pub nmis_handled: u64,
    /// How often that handler found an overflow.
    pub pmis_handled: u64,
    /// [`EXITS`] CPUID instructions, with no counter running.
    pub exits: Reading,
    /// The same with a counter running, ready to interrupt.
    pub exits_while_counting: Reading,
    /// The exits of each kind of MSR access.
    pub accesses: AccessExits,
}

impl Costs {
    /// Measures the system that this runs on. It must have the physical CPU to itself, and
    /// perf's throttling off.
    pub fn measure() -> Self {
        let counting = median_of(|| program_a1(2 * BRANCHES));
        let nmis = interrupts("NMI:");
        let pmis = interrupts("PMI:");
        let sampling = median_of(|| program_a1(PERIOD));
        Self {
            counting,
            sampling,
            nmis_handled: interrupts("NMI:") - nmis,
            pmis_handled: interrupts("PMI:") - pmis,
            exits: idle_exits(),
            exits_while_counting: median_of(|| {
                let mut reading = Reading::default();
                Event::user_branches(2 * BRANCHES).count(&mut || reading = cpuid_exits());
                reading
            }),
            accesses: AccessExits::measure(),
        }
    }

    /// What one PMI adds to a count of the meter.
    pub fn per_pmi(&self, count: impl Fn(&Reading) -> u64) -> f64 {
        (count(&self.sampling) as f64 - count(&self.counting) as f64) / self.sampling.pmis as f64
    }

    /// What one CPUID exit adds to a count of the meter.
    pub fn per_exit(&self, count: impl Fn(&Reading) -> u64) -> f64 {
        count(&self.exits) as f64 / EXITS as f64
    }
}

/// [`Costs::exits`], which needs no PMU.
pub fn idle_exits() -> Reading {
    median_of(cpuid_exits)
}

/// Page faults and the system's own housekeeping land in some runs, and dwarf a few PMIs.
fn median_of(run: impl Fn() -> Reading) -> Reading {
    let mut readings = [(); RUNS].map(|()| run());
    readings.sort_by_key(|reading| reading.instructions);
    readings[RUNS / 2]
}

fn cpuid_exits() -> Reading {
    Reading::of(|| (0..EXITS).for_each(|_| _ = black_box(__cpuid(0))))
}

fn program_a1(period: u64) -> Reading {
    let event = Event::user_branches(period);
    Reading::of(|| _ = event.count(&mut || known_loop(BRANCHES)))
}

/// One row of `/proc/interrupts`, summed over the CPUs.
pub fn interrupts(row: &str) -> u64 {
    let table = fs::read_to_string("/proc/interrupts").unwrap();
    let counts = table.lines().find_map(|line| line.trim().strip_prefix(row));
    let counts = counts.unwrap().split_whitespace();
    counts.map_while(|count| count.parse::<u64>().ok()).sum()
}
