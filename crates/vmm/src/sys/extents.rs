//! Sets of offsets in a file or in memory.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

/// The ranges are in order, and none is empty or touches another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents(Vec<Range<u64>>);

impl Extents {
    /// All of `file` but its holes.
    pub fn of_data(file: &File) -> io::Result<Self> {
        let mut ranges = Vec::new();
        let mut end = 0;
        loop {
            let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(ranges.into_iter().collect()),
                start => start?,
            };
            end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
            ranges.push(start..end);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.iter().map(|range| range.end - range.start).sum()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, offset: u64) -> bool {
        self.within(offset..offset + 1).next().is_some()
    }

    /// The parts that lie in `bounds`.
    pub fn within(&self, bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let overlapping = &self.0[self.overlapping(&bounds)];
        overlapping
            .iter()
            .map(move |range| range.start.max(bounds.start)..range.end.min(bounds.end))
    }

    /// The parts of `bounds` that are not in the set.
    pub fn gaps(&self, bounds: Range<u64>) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        let mut start = bounds.start;
        for range in self.within(bounds.clone()) {
            gaps.push(start..range.start);
            start = range.end;
        }
        gaps.push(start..bounds.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(self.iter().flat_map(|range| other.gaps(range)).collect())
    }

    pub fn remove(&mut self, unwanted: Range<u64>) {
        let indices = self.overlapping(&unwanted);
        let left = Self(self.0[indices.clone()].into()).without(&unwanted.into());
        self.0.splice(indices, left.0);
    }

    /// The indices of the ranges that have something in `bounds`.
    fn overlapping(&self, bounds: &Range<u64>) -> Range<usize> {
        if bounds.is_empty() {
            return 0..0;
        }
        let first = self.0.partition_point(|range| range.end <= bounds.start);
        first..self.0.partition_point(|range| range.start < bounds.end)
    }
}

impl From<Range<u64>> for Extents {
    fn from(range: Range<u64>) -> Self {
        [range].into_iter().collect()
    }
}

impl FromIterator<Range<u64>> for Extents {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges.into_iter().filter(|range| !range.is_empty()));
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
        Self(ranges)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn as_extents(offsets: &BTreeSet<u64>) -> Extents {
        offsets.iter().map(|&it| it..it + 1).collect()
    }

    #[test]
    fn extents_behave_as_sets_of_offsets() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut range = || random.u64(..40)..random.u64(..40);
            let ranges = [range(), range(), range()];
            let bounds = range();
            let mut extents = Extents::from_iter(ranges.clone());
            let offsets = BTreeSet::from_iter(ranges.into_iter().flatten());
            let bounded = BTreeSet::from_iter(bounds.clone());

            assert_eq!(extents, as_extents(&offsets));
            assert_eq!(extents.size(), offsets.len() as u64);
            assert_eq!(extents.contains(20), offsets.contains(&20));
            let within = Vec::from_iter(extents.within(bounds.clone()));
            assert_eq!(within, as_extents(&(&offsets & &bounded)).0);
            let gaps = extents.gaps(bounds.clone());
            assert_eq!(gaps, as_extents(&(&bounded - &offsets)).0);
            extents.remove(bounds);
            assert_eq!(extents, as_extents(&(&offsets - &bounded)));
        }
    }
}
