//! The records of one sampled event.

use std::fmt;
use std::io::{self, Write};

use crate::callchain::Callchain;
use crate::perf_data;
use crate::records::{self, Record, RecordKind};

/// Linux's default for `kernel.perf_event_max_stack`.
const DEFAULT_MAX_STACK: usize = 127;

/// The call stacks that were sampled, and the files that their addresses belong to.
///
/// A profile can be incomplete. Before you rely on it, check [`lost`](Self::lost),
/// [`throttles`](Self::throttles), [`cut_stacks`](Self::cut_stacks) and
/// [`is_truncated`](Self::is_truncated).
#[derive(Clone)]
pub struct Profile {
    /// The event's `perf_event_attr`.
    attributes: Vec<u8>,
    pub(crate) records: Vec<u8>,
    max_bytes: usize,
    is_truncated: bool,
    /// The kernel's own total, which includes losses that no record has reported.
    lost: u64,
    max_stack: usize,
}

impl Profile {
    /// Makes an empty profile that keeps up to `max_bytes` of records.
    ///
    /// `attributes` are the [bytes](crate::Event::as_bytes) of the sampled event.
    pub fn new(attributes: &[u8], max_bytes: usize) -> Self {
        Self {
            attributes: attributes.into(),
            records: Vec::new(),
            max_bytes,
            is_truncated: false,
            lost: 0,
            max_stack: DEFAULT_MAX_STACK,
        }
    }

    /// Appends bytes from the event's ring buffer. A record may be split between two calls.
    ///
    /// Bytes beyond the profile's limit are dropped, and the profile is then truncated.
    pub fn extend(&mut self, bytes: &[u8]) {
        let fitting = bytes.len().min(self.max_bytes - self.records.len());
        self.records.extend(&bytes[..fitting]);
        self.is_truncated |= fitting < bytes.len();
    }

    /// Notes that an unknown number of records never arrived.
    pub fn mark_truncated(&mut self) {
        self.is_truncated = true;
    }

    /// Sets the kernel's own total of lost samples.
    ///
    /// The kernel reports a loss only when it writes its next record, so the records alone can
    /// show too few.
    pub fn set_lost(&mut self, total: u64) {
        self.lost = total;
    }

    /// Sets the sampling kernel's `kernel.perf_event_max_stack`. The default is Linux's, 127.
    pub fn set_max_stack(&mut self, frames: u32) {
        self.max_stack = frames as usize;
    }

    /// Returns the number of samples.
    pub fn samples(&self) -> usize {
        self.count(|kind| matches!(kind, RecordKind::Sample { .. }))
    }

    /// Returns how many samples the kernel dropped because its buffer was full. A lower frequency
    /// avoids that.
    pub fn lost(&self) -> u64 {
        self.lost.max(self.lost_by_records())
    }

    /// Returns how often the kernel stopped sampling until its next tick, because samples came too
    /// quickly. The number of samples that it skipped is unknown. A lower frequency avoids that.
    pub fn throttles(&self) -> usize {
        self.count(|kind| matches!(kind, RecordKind::Throttle))
    }

    /// Returns how many stacks reached [`max_stack`](Self::max_stack), and so lack their outermost
    /// callers.
    pub fn cut_stacks(&self) -> usize {
        self.count(|kind| match kind {
            RecordKind::Sample { callchain, .. } => self.is_cut(*callchain),
            _ => false,
        })
    }

    /// Returns the most frames that the kernel records for one stack, which is its
    /// `kernel.perf_event_max_stack`.
    pub fn max_stack(&self) -> usize {
        self.max_stack
    }

    /// Returns whether an unknown number of samples is missing. That happens when the profile reaches
    /// its size limit, and when records are damaged or do not
    /// arrive.
    pub fn is_truncated(&self) -> bool {
        self.is_truncated || self.count(|kind| matches!(kind, RecordKind::Damaged)) > 0
    }

    /// Writes the profile as a `perf.data` file.
    ///
    /// The file holds no symbols. `perf report` looks for them in the files of the machine that it
    /// runs on, so it cannot name the functions of another machine's kernel.
    pub fn write_perf_data(&self, to: impl Write) -> io::Result<()> {
        let sorted = self.sorted_records();
        let mut data = Vec::from_iter(sorted.iter().map(|record| record.bytes));
        // perf learns of losses only from records, so the unreported ones need a record too.
        let unreported = self.lost.saturating_sub(self.lost_by_records());
        let last_time = sorted.last().map_or(0, |record| record.time);
        let last_loss = records::lost(unreported, last_time);
        if unreported > 0 {
            data.push(&last_loss);
        }
        perf_data::write(to, &self.attributes, &data)
    }

    /// Returns the usable records by time. They arrive out of order, in batches from each CPU.
    pub(crate) fn sorted_records(&self) -> Vec<Record<'_>> {
        let mut records = Vec::from_iter(records::parse(&self.records));
        records.retain(|record| !matches!(record.kind, RecordKind::Unknown | RecordKind::Damaged));
        records.sort_by_key(|record| record.time);
        records
    }

    pub(crate) fn is_cut(&self, callchain: Callchain<'_>) -> bool {
        callchain.frames().count() >= self.max_stack
    }

    fn count(&self, is_wanted: impl Fn(&RecordKind<'_>) -> bool) -> usize {
        records::parse(&self.records)
            .filter(|record| is_wanted(&record.kind))
            .count()
    }

    fn lost_by_records(&self) -> u64 {
        records::parse(&self.records).fold(0, |sum, record| match record.kind {
            RecordKind::Lost(count) => sum.saturating_add(count),
            _ => sum,
        })
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Profile")
            .field("samples", &self.samples())
            .finish_non_exhaustive()
    }
}
