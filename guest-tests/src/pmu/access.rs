//! Which accesses to the PMU's registers exit: the rows of the thesis' table 4.1.

use serde::{Deserialize, Serialize};

use super::event::Event;
use super::meter::Reading;
use super::msr::{self, Device};

/// The exits of one read and of one write of each register, while a counter runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessExits {
    /// An event selector.
    pub selector: [u64; 2],
    /// A general counter.
    pub counter: [u64; 2],
    /// `IA32_PERF_GLOBAL_CTRL`.
    pub control: [u64; 2],
    /// `IA32_PERF_GLOBAL_STATUS`, which cannot be written.
    pub status: u64,
}

impl AccessExits {
    /// Measures the system that this runs on. The caller must stay on one CPU.
    pub fn measure() -> Self {
        let msrs = Device::open(rustix::thread::sched_getcpu()).unwrap();
        let read = |msr| exits(|| _ = msrs.read(msr).unwrap());
        let both = |msr| {
            let value = msrs.read(msr).unwrap();
            [read(msr), exits(|| msrs.write(msr, value).unwrap())]
        };
        let mut measured = Self::default();
        Event::user_branches(0).count(&mut || {
            measured = Self {
                selector: both(msr::EVTSEL0),
                counter: both(msr::A_PMC0),
                control: both(msr::GLOBAL_CTRL),
                status: read(msr::GLOBAL_STATUS),
            }
        });
        measured
    }
}

/// The median, since interrupts and page faults exit too.
fn exits(access: impl Fn()) -> u64 {
    let mut exits = [(); 9].map(|()| Reading::of(&access).exits);
    exits.sort_unstable();
    exits[exits.len() / 2]
}
