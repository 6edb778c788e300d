//! The marks that tie a memory file to its state, and a diff to the memory that it follows.
//!
//! Each snapshot has a random stamp. The marks lie in pages of the BIOS area, a page each, so that
//! any tool that lays a diff over its base carries them along.
//!
//! | page | holds |
//! |---|---|
//! | First | The stamp of the full snapshot. No diff has this page |
//! | Second | The snapshot's own stamp, and then a record of the diffs that lead to it, or of its extents |
//! | The rest | A ring of the stamps of those diffs, which shows if one has been left out |

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::arch::x86::layout::SNAPSHOT_MARKS;
use crate::error::Result;
use crate::sys::PAGE;
use crate::sys::random;

pub type Stamp = [u8; 16];

/// Linux looks for a ROM's signature at the start of each of these pages.
const FULL_STAMP: u64 = SNAPSHOT_MARKS.start + 0x10;
const OWN_STAMP: u64 = FULL_STAMP + PAGE;
const RECORD: u64 = OWN_STAMP + size_of::<Stamp>() as u64;
const MAX_RECORD: usize = 1024;
const RING: u64 = OWN_STAMP + PAGE;
const RING_SIZE: u64 = (SNAPSHOT_MARKS.end - SNAPSHOT_MARKS.start) / PAGE - 2;

const NO_STAMP: Stamp = [0; _];

/// A snapshot's place in a chain of diffs.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Lineage {
    full: Stamp,
    own: Stamp,
    /// How many diffs lead to it, its own included.
    position: u64,
    /// The stamps of the snapshots before it, newest first, as far as the ring remembers them.
    ancestors: Vec<Stamp>,
    /// How much of the guest's memory its file was given.
    pub data_size: u64,
    /// For a full snapshot on a tmpfs, the few ranges that hold all of its data. Finding its holes
    /// would double the cost of a restore.
    #[serde(default)]
    pub extents: Vec<Range<u64>>,
}

impl Lineage {
    /// Starts a chain.
    pub fn new() -> Result<Self> {
        let stamp = random::bytes()?;
        Ok(Self::without_record([stamp, stamp]))
    }

    /// That of a diff that follows this snapshot.
    pub fn next(&self) -> Result<Self> {
        // Each diff also overwrites the slot after its own.
        let remembered = usize::try_from(RING_SIZE - 2).unwrap_or_default();
        let ancestors = [&self.own].into_iter().chain(&self.ancestors);
        Ok(Self {
            full: self.full,
            own: random::bytes()?,
            position: self.position.saturating_add(1),
            ancestors: ancestors.take(remembered).copied().collect(),
            data_size: 0,
            extents: Vec::new(),
        })
    }

    /// Gives `None` for a file that is not a snapshot's memory, or whose writing was interrupted.
    pub fn of(file: &File) -> Option<Self> {
        let own = stamp_at(file, OWN_STAMP);
        if own == NO_STAMP {
            return None;
        }
        let mut bytes = [0; MAX_RECORD];
        file.read_exact_at(&mut bytes, RECORD).ok()?;
        match ciborium::from_reader::<Self, _>(&bytes[..]) {
            Ok(lineage) if lineage.own == own => Some(lineage),
            // Most full snapshots have only the two stamps, and so has a diff of format 1.
            _ => Some(Self::without_record([stamp_at(file, FULL_STAMP), own])),
        }
    }

    fn without_record([full, own]: [Stamp; 2]) -> Self {
        Self {
            full,
            own,
            position: 0,
            ancestors: Vec::new(),
            data_size: 0,
            extents: Vec::new(),
        }
    }

    /// What the state file holds: the stamp of the full snapshot, and this one's.
    pub fn stamps(&self) -> [Stamp; 2] {
        [self.full, self.own]
    }

    pub fn is_full(&self) -> bool {
        self.position == 0
    }

    pub fn is_same_snapshot(&self, other: &Self) -> bool {
        self.own == other.own
    }

    pub fn is_same_chain(&self, other: &Self) -> bool {
        self.full == other.full
    }

    /// Whether `file`, whose lineage this is, has all of the memory and not only a diff.
    pub fn has_base_in(&self, file: &File) -> bool {
        self.full != NO_STAMP && stamp_at(file, FULL_STAMP) == self.full
    }

    /// Whether `file`, whose lineage this is, has had each diff in its turn.
    pub fn has_every_diff_in(&self, file: &File) -> bool {
        self.has_diffs_after(0, file)
    }

    /// Whether `diff`, whose lineage this is, has all that has changed since `base`.
    pub fn follows(&self, base: &Self, diff: &File) -> bool {
        // A diff of format 1 does not say.
        if self.position == 0 {
            return true;
        }
        let is_ancestor = match self
            .recent()
            .find(|&(position, _)| position == base.position)
        {
            Some((_, stamp)) => stamp == base.own,
            None => base.position < self.position && self.is_same_chain(base),
        };
        is_ancestor && self.has_diffs_after(base.position, diff)
    }

    fn has_diffs_after(&self, start: u64, file: &File) -> bool {
        let mut diffs = self.recent().filter(|&(position, _)| position > start);
        diffs.all(|(position, stamp)| stamp_at(file, slot(position)) == stamp)
    }

    /// The positions and stamps of this snapshot and of those before it.
    fn recent(&self) -> impl Iterator<Item = (u64, Stamp)> {
        let stamps = [&self.own].into_iter().chain(&self.ancestors);
        (0..=self.position).rev().zip(stamps.copied())
    }

    /// Writes all marks but those of [`seal`](Self::seal).
    pub fn mark(&self, file: &File) -> io::Result<()> {
        if self.position == 0 {
            return file.write_all_at(&self.full, FULL_STAMP);
        }
        // The next diff overwrites the second, unless the two are merged in the wrong order.
        file.write_all_at(&self.own, slot(self.position))?;
        file.write_all_at(&self.own, slot(self.position.wrapping_add(1)))
    }

    /// The last write to a file. Without it the file is refused.
    pub fn seal(&self, file: &File) -> io::Result<()> {
        let mut bytes = self.own.to_vec();
        if self.position > 0 || !self.extents.is_empty() {
            ciborium::into_writer(self, &mut bytes).map_err(io::Error::other)?;
        }
        bytes.resize(size_of::<Stamp>() + MAX_RECORD, 0);
        file.write_all_at(&bytes, OWN_STAMP)
    }

    /// The first write to a file that is changed in place.
    pub fn unseal(file: &File) -> io::Result<()> {
        if stamp_at(file, OWN_STAMP) != NO_STAMP {
            file.write_all_at(&NO_STAMP, OWN_STAMP)?;
            file.sync_data()?;
        }
        Ok(())
    }
}

/// The page that [`Lineage::seal`] writes to.
pub const SEAL_PAGE: u64 = SNAPSHOT_MARKS.start + PAGE;

pub fn has_full_stamp(file: &File) -> bool {
    stamp_at(file, FULL_STAMP) != NO_STAMP
}

fn slot(position: u64) -> u64 {
    RING + position % RING_SIZE * PAGE
}

fn stamp_at(file: &File, offset: u64) -> Stamp {
    let mut stamp = NO_STAMP;
    match file.read_exact_at(&mut stamp, offset) {
        Ok(()) => stamp,
        Err(_) => NO_STAMP,
    }
}
