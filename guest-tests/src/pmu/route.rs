//! The ways in which a guest can have an event counted.

use std::io;

use serde::{Deserialize, Serialize};

use super::event::{self, Event, Target};
use super::msr::{self, Device};
use super::with_priority_on;
use super::workload::{known_exits, known_loop};

/// The branches of the loop in the work that [`Route::count`] counts.
pub const BRANCHES: u64 = 10_000;
/// The CPUID instructions that follow it. They exit, so KVM has to count them itself.
pub const EMULATED: u64 = 256;

/// A way to count in user mode.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Route {
    /// A general counter, with these bits in its selector.
    Selector(u64),
    /// The fixed counter with this index.
    Fixed(u32),
    /// Whichever counter the kernel picks for this generic event of perf's.
    Perf(u32),
}

impl Route {
    /// Counts a known piece of work. It runs on `cpu`, where nothing else may use a counter.
    pub fn count(self, cpu: usize) -> io::Result<u64> {
        // A counter that is programmed by hand would count other programs too.
        with_priority_on(cpu, || self.count_here(cpu))
    }

    fn count_here(self, cpu: usize) -> io::Result<u64> {
        const FIXED_USR: u64 = 1 << 1;
        let (counter, control, setting, global_bit) = match self {
            Self::Selector(bits) => {
                let setting = bits | msr::EVTSEL_USR | msr::EVTSEL_EN;
                (msr::PMC0, msr::EVTSEL0, setting, 0)
            }
            Self::Fixed(index) => {
                let counter = msr::FIXED_CTR0 + index;
                let setting = FIXED_USR << (4 * index);
                (counter, msr::FIXED_CTR_CTRL, setting, 32 + index)
            }
            Self::Perf(id) => {
                let mut attributes = event::attributes(id);
                attributes.set_exclude_kernel(1);
                return Ok(Event::open(attributes, Target::Thread(0))?.count(&mut work));
            }
        };
        let msrs = Device::open(cpu)?;
        msrs.write(
            msr::GLOBAL_CTRL,
            msrs.read(msr::GLOBAL_CTRL)? | 1 << global_bit,
        )?;
        msrs.write(counter, 0)?;
        msrs.write(control, setting)?;
        work();
        msrs.write(control, 0)?;
        msrs.read(counter)
    }
}

fn work() {
    known_loop(BRANCHES);
    known_exits(EMULATED);
}
