//! The events that a command counts or samples.

use std::slice;
use std::time::Duration;

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use tallyvm_protocol::Kind;

use crate::error::{Error, Result};
use crate::profile;

pub const MAX_EVENTS: usize = 64;

const HARDWARE: &[(&str, u32)] = &[
    ("cycles", perf::PERF_COUNT_HW_CPU_CYCLES),
    ("cpu-cycles", perf::PERF_COUNT_HW_CPU_CYCLES),
    ("instructions", perf::PERF_COUNT_HW_INSTRUCTIONS),
    ("branches", perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
    (
        "branch-instructions",
        perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
    ),
    ("branch-misses", perf::PERF_COUNT_HW_BRANCH_MISSES),
    ("cache-references", perf::PERF_COUNT_HW_CACHE_REFERENCES),
    ("cache-misses", perf::PERF_COUNT_HW_CACHE_MISSES),
    ("ref-cycles", perf::PERF_COUNT_HW_REF_CPU_CYCLES),
    ("bus-cycles", perf::PERF_COUNT_HW_BUS_CYCLES),
];

const SOFTWARE: &[(&str, u32)] = &[
    ("task-clock", perf::PERF_COUNT_SW_TASK_CLOCK),
    ("cpu-clock", perf::PERF_COUNT_SW_CPU_CLOCK),
    ("page-faults", perf::PERF_COUNT_SW_PAGE_FAULTS),
    ("minor-faults", perf::PERF_COUNT_SW_PAGE_FAULTS_MIN),
    ("major-faults", perf::PERF_COUNT_SW_PAGE_FAULTS_MAJ),
    ("context-switches", perf::PERF_COUNT_SW_CONTEXT_SWITCHES),
    ("cpu-migrations", perf::PERF_COUNT_SW_CPU_MIGRATIONS),
];

/// What one event counted. The two clocks count nanoseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// Its name, as the command spelt it.
    pub event: String,
    /// What the counter read.
    pub value: u64,
    /// How long the program ran.
    pub enabled: Duration,
    /// For how much of that the event had a counter. With more events than counters, they take turns.
    pub running: Duration,
}

impl Count {
    /// Whether the event had a counter throughout.
    pub fn is_exact(&self) -> bool {
        self.running >= self.enabled
    }

    /// The value if it is exact, and else scaled up to the whole run. `None` if it had no turn.
    pub fn estimate(&self) -> Option<u64> {
        if self.is_exact() {
            return Some(self.value);
        }
        let scaled = u128::from(self.value).checked_mul(self.enabled.as_nanos())?;
        scaled.checked_div(self.running.as_nanos())?.try_into().ok()
    }
}

/// When to sample a command's call stack, which Linux walks by its frame pointers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sampling {
    /// The event, named as for [`Command::events`](crate::Command::events).
    pub event: String,
    /// Samples for each second of running. The default is 4,000.
    pub frequency: u64,
    /// Events between two samples, in place of a frequency.
    pub period: Option<u64>,
    /// The most bytes of samples to keep. The default is 256 MiB, some five minutes' worth.
    pub max_bytes: usize,
}

impl Sampling {
    /// Samples `event`, such as `cycles`, or without a PMU `cpu-clock`.
    pub fn new(event: impl Into<String>) -> Self {
        Self {
            event: event.into(),
            frequency: 4000,
            period: None,
            max_bytes: 256 << 20,
        }
    }
}

/// An event as the agent opens it: off, until the program that inherits it calls `exec`.
pub struct Event {
    pub name: String,
    pub kind: Kind,
    attributes: perf_event_attr,
}

impl Event {
    pub fn counted(name: &str) -> Result<Self> {
        let mut attributes = attributes(name)?;
        attributes.read_format =
            (perf::PERF_FORMAT_TOTAL_TIME_ENABLED | perf::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
        Ok(Self {
            name: name.into(),
            kind: Kind::Count,
            attributes,
        })
    }

    pub fn sampled(sampling: &Sampling) -> Result<Self> {
        let mut attributes = attributes(&sampling.event)?;
        // The frequency shares its place.
        attributes.sample_period = match sampling.period.unwrap_or(sampling.frequency) {
            0 => return Err(Error::Config("a period or a frequency cannot be 0".into())),
            rate => rate,
        };
        attributes.set_freq(sampling.period.is_none().into());
        attributes.sample_type = profile::SAMPLE_FIELDS;
        attributes.set_sample_id_all(1);
        attributes.set_mmap(1);
        attributes.set_comm(1);
        attributes.set_task(1);
        Ok(Self {
            name: sampling.event.clone(),
            kind: Kind::Sample,
            attributes,
        })
    }

    pub fn needs_pmu(&self) -> bool {
        self.attributes.type_ != perf::PERF_TYPE_SOFTWARE
    }

    pub fn as_bytes(&self) -> &[u8] {
        let start = (&raw const self.attributes).cast();
        // SAFETY: the structure is made of integers, has no padding, and is larger than this.
        unsafe { slice::from_raw_parts(start, perf::PERF_ATTR_SIZE_VER5 as usize) }
    }

    /// Takes what the agent has read from it.
    pub fn count(&self, reading: &[u8]) -> Option<Count> {
        let (&[value, enabled, running], []) = reading.as_chunks() else {
            return None;
        };
        Some(Count {
            event: self.name.clone(),
            value: u64::from_le_bytes(value),
            enabled: Duration::from_nanos(u64::from_le_bytes(enabled)),
            running: Duration::from_nanos(u64::from_le_bytes(running)),
        })
    }
}

fn attributes(name: &str) -> Result<perf_event_attr> {
    parse(name).ok_or_else(|| {
        let names = Vec::from_iter(HARDWARE.iter().chain(SOFTWARE).map(|(name, _)| *name));
        Error::Config(format!(
            "there is no event {name:?}; give a raw code such as r20c4, or one of {}, \
             with :u or :k for user or kernel mode alone",
            names.join(", ")
        ))
    })
}

fn parse(text: &str) -> Option<perf_event_attr> {
    let (name, modes) = text.split_once(':').unwrap_or((text, "uk"));
    let find = |kind, table: &[(&str, u32)]| {
        let (_, config) = table.iter().find(|(known, _)| *known == name)?;
        Some((kind, u64::from(*config)))
    };
    let raw = || u64::from_str_radix(name.strip_prefix('r')?, 16).ok();
    let mut attributes = perf_event_attr::default();
    (attributes.type_, attributes.config) = find(perf::PERF_TYPE_HARDWARE, HARDWARE)
        .or_else(|| find(perf::PERF_TYPE_SOFTWARE, SOFTWARE))
        .or_else(|| Some((perf::PERF_TYPE_RAW, raw()?)))?;
    // Every kernel and perf since Linux 4.1 knows this size.
    attributes.size = perf::PERF_ATTR_SIZE_VER5;
    attributes.set_exclude_user((modes == "k").into());
    attributes.set_exclude_kernel((modes == "u").into());
    attributes.set_disabled(1);
    attributes.set_inherit(1);
    attributes.set_enable_on_exec(1);
    ["u", "k", "uk", "ku"]
        .contains(&modes)
        .then_some(attributes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_codes_and_modes_mean_what_they_do_to_perf() {
        let read = |text| {
            let it = parse(text)?;
            Some((it.type_, it.config, it.exclude_user(), it.exclude_kernel()))
        };
        assert_eq!(read("instructions:u"), Some((0, 1, 0, 1)));
        assert_eq!(read("ref-cycles:k"), Some((0, 9, 1, 0)));
        assert_eq!(read("page-faults"), Some((1, 2, 0, 0)));
        assert_eq!(read("r20c4:uk"), Some((4, 0x20c4, 0, 0)));
        for text in ["", "r", "rz", "cycles:", "cycles:p", "cycles,branches"] {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn a_count_that_took_turns_is_scaled_and_no_reading_overflows() {
        let estimate = |words: [u64; 3]| {
            let reading = words.map(u64::to_le_bytes).concat();
            let count = Event::counted("cycles").unwrap().count(&reading).unwrap();
            (count.is_exact(), count.estimate())
        };
        assert_eq!(estimate([7, 10, 10]), (true, Some(7)));
        assert_eq!(estimate([7, 30, 10]), (false, Some(21)));
        assert_eq!(estimate([0, 30, 0]), (false, None));
        assert_eq!(estimate([u64::MAX, u64::MAX, 1]), (false, None));
    }
}
