//! Counts of a guest's work that the guest cannot forge.

use std::fs::File;
use std::io::{self, Read};
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::os::fd::FromRawFd;

use kvm_ioctls::VcpuFd;
use perf_event_open_sys::bindings::{self as perf, perf_event_attr};

use crate::uapi::{self, KVM_PMU_PASSTHROUGH_METER};
use crate::{Error, NoMeter, Plan, Refusal, Statistics};

/// How many general counters a metered guest goes without.
pub(crate) const COUNTERS: u8 = 2;

/// What a guest has run, in all rings. What the host does for it is not included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub struct Metered {
    /// The instructions that it has retired.
    pub instructions: u64,
    /// The core's cycles while it was not halted.
    pub cycles: u64,
}

impl Metered {
    /// Returns each count with KVM's name for it.
    pub fn named(self) -> [(&'static str, u64); 2] {
        [(INSTRUCTIONS, self.instructions), (CYCLES, self.cycles)]
    }
}

impl Add for Metered {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            instructions: self.instructions.saturating_add(other.instructions),
            cycles: self.cycles.saturating_add(other.cycles),
        }
    }
}

impl Sub for Metered {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            instructions: self.instructions.saturating_sub(earlier.instructions),
            cycles: self.cycles.saturating_sub(earlier.cycles),
        }
    }
}

impl Sum for Metered {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

pub(crate) const INSTRUCTIONS: &str = "metered_instructions";
const CYCLES: &str = "metered_cycles";

/// One vCPU's meter, from [`Plan::open_meter`]. Any thread can read it, also once the vCPU has ended.
#[derive(Debug)]
pub struct Meter(Source);

#[derive(Debug)]
enum Source {
    Kvm(Statistics),
    Perf { instructions: File, cycles: File },
}

impl Plan {
    /// Returns whether the guest is [metered](crate::Request::meter).
    pub fn is_metered(&self) -> bool {
        self.is_metered
    }

    /// Returns whether the host's perf meters the guest, because the kernel lacks the series
    /// `meter`. No VM on the host can then have the mediated vPMU or passthrough.
    pub fn is_metered_by_perf(&self) -> bool {
        self.is_metered && !self.has_flag(KVM_PMU_PASSTHROUGH_METER)
    }

    /// Opens the meter of `vcpu`, if the plan has one. Call this on the thread that is to run the
    /// vCPU, before it does.
    pub fn open_meter(&self, vcpu: &VcpuFd) -> Result<Option<Meter>, Error> {
        if !self.is_metered {
            return Ok(None);
        }
        let source = if self.is_metered_by_perf() {
            Source::Perf {
                instructions: open_event(perf::PERF_COUNT_HW_INSTRUCTIONS)?,
                cycles: open_event(perf::PERF_COUNT_HW_CPU_CYCLES)?,
            }
        } else {
            Source::Kvm(Statistics::open(vcpu)?)
        };
        Ok(Some(Meter(source)))
    }
}

impl Meter {
    /// Reads the totals since the vCPU was made. They are exact unless it is running, when they can
    /// be some tens of milliseconds behind.
    pub fn read(&self) -> Result<Metered, Error> {
        Ok(match &self.0 {
            Source::Kvm(statistics) => Metered {
                instructions: statistics.value(INSTRUCTIONS)?,
                cycles: statistics.value(CYCLES)?,
            },
            Source::Perf {
                instructions,
                cycles,
            } => Metered {
                instructions: read_event(instructions)?,
                cycles: read_event(cycles)?,
            },
        })
    }
}

fn open_event(event: u32) -> Result<File, Error> {
    let times = perf::PERF_FORMAT_TOTAL_TIME_ENABLED | perf::PERF_FORMAT_TOTAL_TIME_RUNNING;
    let mut attributes = perf_event_attr {
        type_: perf::PERF_TYPE_HARDWARE,
        size: perf::PERF_ATTR_SIZE_VER5,
        config: event.into(),
        read_format: times.into(),
        ..Default::default()
    };
    attributes.set_exclude_host(1);
    // The guest's own emulated counters are pinned too, but come later and so rank lower.
    attributes.set_pinned(1);
    let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` is at least as large as it says, and outlives the call.
    let opened =
        unsafe { perf_event_open_sys::perf_event_open(&raw mut attributes, 0, -1, -1, flags) };
    let descriptor = uapi::checked(opened).map_err(explain)?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

fn explain(error: io::Error) -> Error {
    let reason = match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => NoMeter::BesideMediated,
        Some(libc::EACCES | libc::EPERM) => NoMeter::NotAllowed,
        Some(libc::ENOENT | libc::ENOSYS) => NoMeter::NoPmu,
        _ => return Error::Meter(error),
    };
    Refusal::NoMeter(reason).into()
}

fn read_event(mut event: &File) -> Result<u64, Error> {
    let mut words = [[0; 8]; 3];
    let length = event.read(words.as_flattened_mut()).map_err(Error::Meter)?;
    let [count, enabled, running] = words.map(u64::from_ne_bytes);
    // A pinned event that has once found no counter reads as empty.
    if length == 0 || running != enabled {
        return Err(Error::MeterInterrupted);
    }
    Ok(count)
}
