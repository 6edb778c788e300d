//! A command's samples.

#[cfg(feature = "flame-graph")]
mod processes;
mod records;
#[cfg(feature = "flame-graph")]
mod stacks;
#[cfg(feature = "flame-graph")]
mod symbols;
#[cfg(test)]
#[cfg(feature = "flame-graph")]
mod tests;

use std::fmt;
use std::io::{self, Write};

pub use records::SAMPLE_FIELDS;
#[cfg(feature = "flame-graph")]
pub use stacks::Stacks;

use records::{Meaning, Record, Stack};

/// Linux's default, which an agent that names no limit has left alone.
const DEFAULT_MAX_STACK: usize = 127;

/// The call stacks that were [sampled](crate::Command::sample), and which files their addresses
/// belong to. It all comes from the guest.
///
/// Before you trust it, check [`lost`](Self::lost), [`throttles`](Self::throttles),
/// [`cut_stacks`](Self::cut_stacks) and [`is_truncated`](Self::is_truncated).
#[derive(Clone)]
pub struct Profile {
    /// The event's `perf_event_attr`.
    attributes: Vec<u8>,
    records: Vec<u8>,
    room: usize,
    is_truncated: bool,
    /// The guest's own total, which has the losses that no record came after.
    lost: u64,
    max_stack: usize,
}

impl Profile {
    pub(crate) fn new(attributes: &[u8], room: usize) -> Self {
        Self {
            attributes: attributes.into(),
            records: Vec::new(),
            room,
            is_truncated: false,
            lost: 0,
            max_stack: DEFAULT_MAX_STACK,
        }
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        let fitting = bytes.len().min(self.room - self.records.len());
        self.records.extend(&bytes[..fitting]);
        self.is_truncated |= fitting < bytes.len();
    }

    pub(crate) fn mark_truncated(&mut self) {
        self.is_truncated = true;
    }

    pub(crate) fn set_lost(&mut self, total: u64) {
        self.lost = total;
    }

    pub(crate) fn set_max_stack(&mut self, frames: u32) {
        self.max_stack = frames as usize;
    }

    /// The number of samples.
    pub fn samples(&self) -> usize {
        self.count(|it| matches!(it, Meaning::Sample { .. }))
    }

    /// How many more the guest's kernel had no room for. A lower frequency avoids that.
    pub fn lost(&self) -> u64 {
        self.lost.max(self.lost_by_records())
    }

    /// How often the guest's kernel stopped sampling until its next tick, because samples came too
    /// quickly. Nobody knows how many it did not take. A lower frequency avoids that.
    pub fn throttles(&self) -> usize {
        self.count(|it| matches!(it, Meaning::Throttle))
    }

    /// How many stacks reached [`max_stack`](Self::max_stack), and so lack their outer callers.
    pub fn cut_stacks(&self) -> usize {
        self.count(|it| matches!(it, Meaning::Sample { stack, .. } if self.is_cut(*stack)))
    }

    /// The most frames of a stack that the guest's kernel records: its `kernel.perf_event_max_stack`.
    pub fn max_stack(&self) -> usize {
        self.max_stack
    }

    /// Whether an unknown number of samples is missing: the profile reached
    /// [`Sampling::max_bytes`](crate::Sampling::max_bytes), or the guest did not hand it over whole.
    pub fn is_truncated(&self) -> bool {
        self.is_truncated || self.count(|it| matches!(it, Meaning::Damaged)) > 0
    }

    fn count(&self, is_wanted: impl Fn(&Meaning<'_>) -> bool) -> usize {
        let records = records::parse(&self.records);
        records.filter(|it| is_wanted(&it.meaning)).count()
    }

    fn lost_by_records(&self) -> u64 {
        records::parse(&self.records).fold(0, |sum, record| match record.meaning {
            Meaning::Lost(count) => sum.saturating_add(count),
            _ => sum,
        })
    }

    fn is_cut(&self, stack: Stack<'_>) -> bool {
        stack.frames().count() >= self.max_stack
    }

    /// Writes a `perf.data` file. `perf report` finds the symbols of the programs that were copied
    /// in from its host, but not those of the guest's kernel.
    pub fn write_perf_data(&self, mut to: impl Write) -> io::Result<()> {
        const HEADER_SIZE: usize = 104;
        // The attributes are followed by the place of their IDs, which one event does without.
        let attributes = [&self.attributes[..], &[0; 16]].concat();
        let records = self.in_order();
        let last_loss = match self.lost() - self.lost_by_records() {
            0 => Vec::new(),
            count => records::lost(count, records.last().map_or(0, |it| it.time)),
        };
        let mut records = Vec::from_iter(records.iter().map(|record| record.bytes));
        records.push(&last_loss);
        let data_size = records.iter().map(|record| record.len()).sum();
        let (size, data_start) = (attributes.len(), HEADER_SIZE + attributes.len());
        let fields = [HEADER_SIZE, size, HEADER_SIZE, size, data_start, data_size];
        let header = [*b"PERFILE2"]
            .into_iter()
            .chain(fields.map(usize::to_le_bytes));
        let mut start = Vec::from_iter(header.flatten());
        start.resize(HEADER_SIZE, 0);
        to.write_all(&[start, attributes].concat())?;
        records.iter().try_for_each(|record| to.write_all(record))?;
        to.flush()
    }

    /// Each CPU's records come in batches.
    fn in_order(&self) -> Vec<Record<'_>> {
        let mut records = Vec::from_iter(records::parse(&self.records));
        records.retain(|it| !matches!(it.meaning, Meaning::Unknown | Meaning::Damaged));
        records.sort_by_key(|record| record.time);
        records
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Profile"))
            .field("samples", &self.samples())
            .finish_non_exhaustive()
    }
}

/// Whatever its records are, a profile can be written. They also stand in for the guest's files.
#[cfg(any(test, feature = "fuzzing"))]
pub fn exercise(profile: &Profile) {
    assert!(profile.write_perf_data(io::sink()).is_ok());
    profile.lost();
    #[cfg(feature = "flame-graph")]
    stacks::exercise(profile);
}

#[cfg(all(feature = "flame-graph", feature = "fuzzing"))]
pub fn exercise_symbols(file: &[u8]) {
    for symbols in [symbols::Symbols::of_elf, symbols::Symbols::of_kallsyms].map(|of| of(file)) {
        (0..=u16::MAX)
            .step_by(512)
            .for_each(|place| _ = symbols.name(place.into()));
    }
}
