//! A command's samples.

#[cfg(feature = "flame-graph")]
mod processes;
mod records;
#[cfg(feature = "flame-graph")]
mod stacks;
#[cfg(feature = "flame-graph")]
mod symbols;

use std::fmt;
use std::io::{self, Write};

pub use records::SAMPLE_FIELDS;
#[cfg(feature = "flame-graph")]
pub use stacks::Stacks;

use records::{Meaning, Record};

/// The call stacks that were [sampled](crate::Command::sample), and which files their addresses
/// belong to. It all comes from the guest.
#[derive(Clone)]
pub struct Profile {
    /// The event's `perf_event_attr`.
    attributes: Vec<u8>,
    records: Vec<u8>,
    room: usize,
    is_truncated: bool,
}

impl Profile {
    pub(crate) fn new(attributes: &[u8], room: usize) -> Self {
        Self {
            attributes: attributes.into(),
            records: Vec::new(),
            room,
            is_truncated: false,
        }
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        let fitting = bytes.len().min(self.room - self.records.len());
        self.records.extend(&bytes[..fitting]);
        self.is_truncated |= fitting < bytes.len();
    }

    /// The number of samples.
    pub fn samples(&self) -> usize {
        let is_sample = |it: &Record<'_>| matches!(it.meaning, Meaning::Sample { .. });
        records::parse(&self.records).filter(is_sample).count()
    }

    /// How many more the guest's kernel had no room for. A lower frequency avoids that.
    pub fn lost(&self) -> u64 {
        records::parse(&self.records).fold(0, |sum, record| match record.meaning {
            Meaning::Lost(count) => sum.saturating_add(count),
            _ => sum,
        })
    }

    /// Whether later samples were dropped, at [`Sampling::max_bytes`](crate::Sampling::max_bytes).
    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    /// Writes a `perf.data` file. `perf report` finds the symbols of the programs that were copied
    /// in from its host, but not those of the guest's kernel.
    pub fn write_perf_data(&self, mut to: impl Write) -> io::Result<()> {
        const HEADER_SIZE: usize = 104;
        // The attributes are followed by the place of their IDs, which one event does without.
        let attributes = [&self.attributes[..], &[0; 16]].concat();
        let records = self.in_order();
        let data_size = records.iter().map(|record| record.bytes.len()).sum();
        let (size, data_start) = (attributes.len(), HEADER_SIZE + attributes.len());
        let fields = [HEADER_SIZE, size, HEADER_SIZE, size, data_start, data_size];
        let header = [*b"PERFILE2"]
            .into_iter()
            .chain(fields.map(usize::to_le_bytes));
        let mut start = Vec::from_iter(header.flatten());
        start.resize(HEADER_SIZE, 0);
        to.write_all(&[start, attributes].concat())?;
        (records.iter()).try_for_each(|record| to.write_all(record.bytes))?;
        to.flush()
    }

    /// Each CPU's records come in batches.
    fn in_order(&self) -> Vec<Record<'_>> {
        let mut records = Vec::from_iter(records::parse(&self.records));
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
