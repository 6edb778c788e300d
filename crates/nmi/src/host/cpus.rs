//! Sets of host CPUs.

use std::collections::BTreeSet;
use std::fmt;

/// A set of host CPUs. It is displayed as the kernel writes one, such as `1-3,6`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cpus(BTreeSet<usize>);

impl Cpus {
    /// Reads a list that the kernel wrote.
    pub(super) fn parse(list: &str) -> Option<Self> {
        let mut cpus = BTreeSet::new();
        for range in list.split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(Self(cpus))
    }

    /// Whether the set contains `cpu`.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.contains(&cpu)
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the CPUs' numbers in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().copied()
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(BTreeSet::from_iter(cpus))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus = Vec::from_iter(self.iter());
        let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        formatter.pad(&Vec::from_iter(ranges).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_and_written_as_the_kernel_does() {
        let lists: [(_, &[usize]); 4] = [
            ("", &[]),
            ("1", &[1]),
            ("0-1", &[0, 1]),
            ("1-3,6,4094-4095", &[1, 2, 3, 6, 4094, 4095]),
        ];
        for (text, numbers) in lists {
            let cpus = Cpus::from_iter(numbers.iter().copied());
            assert_eq!(cpus.to_string(), text);
            assert_eq!(Cpus::parse(text), Some(cpus));
        }
        for text in ["1-", ",1", "all"] {
            assert_eq!(Cpus::parse(text), None, "{text}");
        }
    }
}
