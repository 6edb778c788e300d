//! Linux's table of its own symbols, found in its memory.
//!
//! `scripts/kallsyms.c` writes it. Its parts are the count of symbols, their compressed names, a
//! marker for every 256th name, the tokens that the names are made of, the tokens' index, and the
//! addresses. Only the last have moved and changed since Linux 4.20.

use memchr::memmem;

use crate::event::Memory;
use crate::paging::PAGE;

/// Where x86-64 Linux maps its image and its modules.
pub const KERNEL_MAP: u64 = 0xffff_ffff_8000_0000;

/// Each digit is its own token.
const DIGIT_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const TOKENS: usize = 256;
const NAMES_PER_MARKER: usize = 256;
const MAX_NAME: usize = 512;

// These bound the work that a hostile guest can cause.
const MIB: u64 = 1 << 20;
/// How far above the kernel's code the tokens are looked for.
const MAX_DISTANCE: u64 = 64 * MIB;
/// How much of the table may lie before the tokens, and after them.
const MAX_BEFORE: u64 = 12 * MIB;
const MAX_AFTER: u64 = 4 * MIB;
const MAX_CANDIDATES: usize = 4;

/// A place in the kernel's code. The image is in one piece in physical memory too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelImage {
    pub(crate) address: u64,
    pub(crate) physical: u64,
}

/// The names in a guest's kernel.
#[derive(Debug)]
pub struct Symbols {
    /// In ascending order.
    addresses: Vec<u64>,
    /// Where each one's name is in `names`.
    starts: Vec<usize>,
    names: Vec<u8>,
    tokens: Vec<Vec<u8>>,
}

impl KernelImage {
    /// Reads some tens of MiB of the guest's memory. Gives `None` if the kernel has no such table.
    pub fn read_symbols(self, memory: &dyn Memory) -> Option<Symbols> {
        let finder = memmem::Finder::new(DIGIT_TOKENS);
        let in_chunk = |chunk: u64| {
            let bytes = self.read(memory, chunk, MIB + PAGE);
            let places = finder.find_iter(&bytes).map(|it| chunk + it as u64);
            Vec::from_iter(places.take(MAX_CANDIDATES))
        };
        let chunks = (0..MAX_DISTANCE / MIB).map(|index| index * MIB);
        let mut candidates = chunks.flat_map(in_chunk).take(MAX_CANDIDATES);
        candidates.find_map(|digits| {
            let start = digits.saturating_sub(MAX_BEFORE) / PAGE * PAGE;
            let window = Window {
                bytes: self.read(memory, start, digits - start + MAX_AFTER),
                address: (self.address / PAGE * PAGE).wrapping_add(start),
            };
            window.parse((digits - start).try_into().ok()?, self.address)
        })
    }

    /// `offset` is from the start of this place's page. Where there is no memory, it gives zeros.
    fn read(self, memory: &dyn Memory, offset: u64, length: u64) -> Vec<u8> {
        let mut pages = vec![[0; 4096]; length.div_ceil(PAGE).try_into().unwrap_or(0)];
        let first = self.physical / PAGE + offset / PAGE;
        for (frame, page) in (first..).zip(&mut pages) {
            memory.read(frame * PAGE, page);
        }
        pages.into_flattened()
    }
}

/// A copy of the part of the image that has the table.
struct Window {
    bytes: Vec<u8>,
    /// Of the first byte, in the guest.
    address: u64,
}

impl Window {
    fn array<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.bytes.get(at..)?.first_chunk().copied()
    }

    fn short(&self, at: usize) -> Option<usize> {
        self.array(at).map(|it| u16::from_le_bytes(it).into())
    }

    fn long(&self, at: usize) -> Option<usize> {
        u32::from_le_bytes(self.array(at)?).try_into().ok()
    }

    /// `code` is an address that the table must cover.
    fn parse(&self, digits: usize, code: u64) -> Option<Symbols> {
        let index = self.find_token_index(digits)?;
        let table = digits.checked_sub(self.short(index + 2 * usize::from(b'0'))?)?;
        let token = |number| {
            let rest = self.bytes.get(table + self.short(index + 2 * number)?..)?;
            let length = rest.iter().take(MAX_NAME).position(|&byte| byte == 0)?;
            Some(rest[..length].to_vec())
        };
        let tokens = (0..TOKENS).map(token).collect::<Option<_>>()?;

        let places = (0..table / 4).rev().map(|word| 4 * word);
        let runs = places.filter_map(|at| Some((at, self.markers_at(at)?)));
        let (count_at, names, starts) = runs
            .take(MAX_CANDIDATES)
            .find_map(|(at, markers)| self.find_names(at, &markers))?;

        let layouts = self.address_layouts(count_at, index + 2 * TOKENS, starts.len());
        let covers = |all: &Vec<u64>| all.first() <= Some(&code) && Some(&code) <= all.last();
        let addresses = layouts
            .into_iter()
            .flatten()
            .find(|it| it.is_sorted() && covers(it))?;
        Some(Symbols {
            addresses,
            starts,
            names: names.to_vec(),
            tokens,
        })
    }

    fn find_token_index(&self, digits: usize) -> Option<usize> {
        let mut ends = memchr::memchr_iter(0, self.bytes.get(digits..)?);
        let end = digits + ends.nth(TOKENS - 1 - usize::from(b'0'))? + 1;
        // The alignment is 4 or 8, and the first entry is 0.
        let mut places = [4, 8].into_iter().map(|it| end.next_multiple_of(it));
        places.find(|&at| self.short(at) == Some(0) && self.short(at + 2) > Some(0))
    }

    /// Markers start at 0, and rise by what 256 names can take.
    fn markers_at(&self, at: usize) -> Option<Vec<usize>> {
        let steps = 4 * NAMES_PER_MARKER..64 * NAMES_PER_MARKER;
        if self.long(at)? != 0 || !steps.contains(&self.long(at + 4)?) {
            return None;
        }
        let mut markers = vec![0];
        let mut last = 0;
        while let Some(next) = self.long(at + 4 * markers.len())
            && steps.contains(&next.wrapping_sub(last))
        {
            markers.push(next);
            last = next;
        }
        // No kernel has fewer than a few thousand symbols.
        (markers.len() > 8).then_some(markers)
    }

    /// Returns where the count is, the names, and where each starts among them.
    fn find_names(&self, end: usize, markers: &[usize]) -> Option<(usize, &[u8], Vec<usize>)> {
        let latest = end.checked_sub(*markers.last()?)?;
        let places = (0..=latest / 4).rev().take(16 * NAMES_PER_MARKER);
        let counts = places.filter_map(|word| Some((4 * word, self.long(4 * word)?)));
        let fitting = counts.filter(|(_, count)| count.div_ceil(NAMES_PER_MARKER) == markers.len());
        fitting.take(MAX_CANDIDATES).find_map(|(at, count)| {
            [4, 8].into_iter().find_map(|alignment| {
                let names = self.bytes.get(at + alignment..end)?;
                Some((at, names, name_starts(names, count, markers)?))
            })
        })
    }

    /// The addresses as each of the layouts would have them.
    fn address_layouts(&self, before: usize, after: usize, count: usize) -> [Option<Vec<u64>>; 3] {
        let padded = (4 * count).next_multiple_of(8);
        let earlier = before.checked_sub(8 + padded);
        [
            // Up to Linux 6.3 the offsets and their base come first, and then last.
            earlier.and_then(|at| self.addresses_from_base(at, count)),
            self.addresses_from_base(after, count),
            // From Linux 7.0 on, each offset is from its own place.
            self.offsets(after, count).map(|offsets| {
                let places = (after as u64..).step_by(4);
                let address =
                    |(at, offset)| self.address.wrapping_add(at).wrapping_add_signed(offset);
                places.zip(offsets).map(address).collect()
            }),
        ]
    }

    fn offsets(&self, at: usize, count: usize) -> Option<impl Iterator<Item = i64> + Clone> {
        let (words, _) = self.bytes.get(at..at + 4 * count)?.as_chunks();
        Some(words.iter().map(|&word| i32::from_le_bytes(word).into()))
    }

    fn addresses_from_base(&self, at: usize, count: usize) -> Option<Vec<u64>> {
        let base = u64::from_le_bytes(self.array((at + 4 * count).next_multiple_of(8))?);
        let offsets = self.offsets(at, count).filter(|_| base >= KERNEL_MAP)?;
        // Up to Linux 6.14, per-CPU variables have the positive offsets, which are absolute.
        let has_absolutes = offsets.clone().any(|offset| offset < 0);
        let address = |offset: i64| match offset {
            ..0 => base.wrapping_add_signed(-1 - offset),
            _ if has_absolutes => offset.unsigned_abs(),
            _ => base.wrapping_add_signed(offset),
        };
        Some(offsets.map(address).collect())
    }
}

/// Returns a compressed name's tokens, and its size with its length, which is in ULEB128.
fn split_name(names: &[u8]) -> Option<(&[u8], usize)> {
    let (header, length) = match *names {
        [low @ ..0x80, ..] => (1, usize::from(low)),
        [low, high, ..] => (2, usize::from(low & 0x7f) | usize::from(high) << 7),
        _ => return None,
    };
    Some((names.get(header..header + length)?, header + length))
}

fn name_starts(names: &[u8], count: usize, markers: &[usize]) -> Option<Vec<usize>> {
    let mut starts = Vec::with_capacity(count);
    let mut start = 0;
    for index in 0..count {
        if index % NAMES_PER_MARKER == 0 && markers.get(index / NAMES_PER_MARKER) != Some(&start) {
            return None;
        }
        starts.push(start);
        start += split_name(names.get(start..)?)?.1;
    }
    Some(starts)
}

impl Symbols {
    /// Where the function that has `address` starts. Gives `None` outside the kernel's image.
    pub(crate) fn start_of(&self, address: u64) -> Option<u64> {
        let next = self.addresses.partition_point(|&start| start <= address);
        self.addresses.get(next)?;
        let start = *self.addresses.get(next.checked_sub(1)?)?;
        (start >= KERNEL_MAP).then_some(start)
    }

    /// Of several names for one address, Linux too gives the first.
    pub(crate) fn name_of(&self, address: u64) -> Option<Vec<u8>> {
        let start = self.start_of(address)?;
        let index = self.addresses.partition_point(|&other| other < start);
        let (tokens, _) = split_name(self.names.get(*self.starts.get(index)?..)?)?;
        let bytes = tokens.iter().flat_map(|&it| &self.tokens[usize::from(it)]);
        // The first letter is the symbol's type.
        Some(bytes.skip(1).take(MAX_NAME).copied().collect())
    }
}
