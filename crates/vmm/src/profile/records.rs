//! The records of perf's ring buffer, as perf_event_open(2) describes them.

use perf_event_open_sys::bindings as perf;

/// What a sample holds. Every other record ends with the process, the thread and the time.
pub const SAMPLE_FIELDS: u64 = (perf::PERF_SAMPLE_IP
    | perf::PERF_SAMPLE_TID
    | perf::PERF_SAMPLE_TIME
    | perf::PERF_SAMPLE_PERIOD
    | perf::PERF_SAMPLE_CALLCHAIN) as u64;

const HAVE_A_SHAPE: [u32; 6] = [
    perf::PERF_RECORD_SAMPLE,
    perf::PERF_RECORD_MMAP,
    perf::PERF_RECORD_COMM,
    perf::PERF_RECORD_FORK,
    perf::PERF_RECORD_LOST,
    perf::PERF_RECORD_LOST_SAMPLES,
];

pub type Word = [u8; 8];

pub struct Record<'a> {
    pub bytes: &'a [u8],
    pub time: u64,
    pub meaning: Meaning<'a>,
}

#[cfg_attr(not(feature = "flame-graph"), allow(dead_code))]
pub enum Meaning<'a> {
    Sample {
        process: u32,
        period: u64,
        stack: Stack<'a>,
    },
    Map {
        process: u32,
        start: u64,
        size: u64,
        offset: u64,
        path: &'a [u8],
    },
    Exec {
        process: u32,
        name: &'a [u8],
    },
    Fork {
        process: u32,
        parent: u32,
    },
    Lost(u64),
    /// The kernel has stopped sampling until its next tick.
    Throttle,
    /// Of use to perf, but not to us.
    Other,
    /// Of a kind that we did not ask for.
    Unknown,
    /// Not whole, or not of its kind's shape.
    Damaged,
}

/// A sample's call chain: addresses, and markers that say whose the next ones are.
#[derive(Clone, Copy)]
pub struct Stack<'a>(&'a [Word]);

#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    Kernel,
    User,
    Other,
}

#[cfg_attr(not(feature = "flame-graph"), allow(dead_code))]
pub struct Frame {
    pub context: Context,
    /// For a caller, an address within its call and not the one after it.
    pub address: u64,
}

impl Stack<'_> {
    /// The innermost comes first.
    pub fn frames(self) -> impl Iterator<Item = Frame> {
        let mut context = Context::Other;
        let mut is_caller = false;
        self.0.iter().filter_map(move |word| {
            let word = u64::from_le_bytes(*word);
            // The user's part is the last, and a wrong frame pointer can put any value there.
            if word >= perf::PERF_CONTEXT_MAX && context != Context::User {
                context = match word {
                    perf::PERF_CONTEXT_KERNEL => Context::Kernel,
                    perf::PERF_CONTEXT_USER => Context::User,
                    _ => Context::Other,
                };
                is_caller = false;
                return None;
            }
            let address = word.saturating_sub(is_caller.into());
            is_caller = true;
            Some(Frame { context, address })
        })
    }
}

/// A record whose size cannot be right is the last, for the next cannot be found.
pub fn parse(mut rest: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let (bytes, content) = match size_of_first(rest) {
            Some(size) => (&rest[..size], read_whole(&rest[..size])),
            None => (rest, None),
        };
        rest = &rest[bytes.len()..];
        let (time, meaning) = content.unwrap_or((&[0; 8], Meaning::Damaged));
        Some(Record {
            bytes,
            time: u64::from_le_bytes(*time),
            meaning,
        })
    })
}

/// The record that tells perf of `count` lost ones.
pub fn lost(count: u64, time: u64) -> Vec<u8> {
    const SIZE: u64 = 5 * 8;
    let header = u64::from(perf::PERF_RECORD_LOST) | SIZE << 48;
    [header, 0, count, 0, time].map(u64::to_le_bytes).concat()
}

fn size_of_first(bytes: &[u8]) -> Option<usize> {
    let &[.., low, high]: &Word = bytes.first_chunk()?;
    let size = usize::from(u16::from_le_bytes([low, high]));
    (size > 0 && size % 8 == 0 && size <= bytes.len()).then_some(size)
}

fn read_whole(record: &[u8]) -> Option<(&Word, Meaning<'_>)> {
    let (&[a, b, c, d, misc @ .., _, _], body) = record.as_chunks::<8>().0.split_first()?;
    let kind = u32::from_le_bytes([a, b, c, d]);
    read(kind, u16::from_le_bytes(misc).into(), body)
}

fn read(kind: u32, misc: u32, body: &[Word]) -> Option<(&Word, Meaning<'_>)> {
    let number = |word: &Word| u64::from_le_bytes(*word);
    let halves =
        |&[a, b, c, d, e, f, g, h]: &Word| [[a, b, c, d], [e, f, g, h]].map(u32::from_le_bytes);
    let process = |word| halves(word)[0];
    let meaning = match (kind, body) {
        (perf::PERF_RECORD_SAMPLE, [_, ids, time, period, depth, stack @ ..]) => {
            let sample = Meaning::Sample {
                process: process(ids),
                period: number(period),
                stack: Stack(stack),
            };
            return (number(depth) == stack.len() as u64).then_some((time, sample));
        }
        (perf::PERF_RECORD_MMAP, [ids, start, size, offset, path @ .., _, _]) => Meaning::Map {
            process: process(ids),
            start: number(start),
            size: number(size),
            offset: number(offset),
            path: text(path)?,
        },
        (perf::PERF_RECORD_COMM, [ids, name @ .., _, _]) => {
            let (process, name) = (process(ids), text(name)?);
            match misc & perf::PERF_RECORD_MISC_COMM_EXEC {
                0 => Meaning::Other,
                _ => Meaning::Exec { process, name },
            }
        }
        (perf::PERF_RECORD_FORK, [ids, ..]) => {
            let [process, parent] = halves(ids);
            Meaning::Fork { process, parent }
        }
        (perf::PERF_RECORD_LOST, [_, count, ..]) => Meaning::Lost(number(count)),
        (perf::PERF_RECORD_LOST_SAMPLES, [count, ..]) => Meaning::Lost(number(count)),
        (perf::PERF_RECORD_THROTTLE, _) => Meaning::Throttle,
        (perf::PERF_RECORD_EXIT | perf::PERF_RECORD_UNTHROTTLE, _) => Meaning::Other,
        _ if HAVE_A_SHAPE.contains(&kind) => return None,
        _ => return Some((&[0; 8], Meaning::Unknown)),
    };
    Some((body.last()?, meaning))
}

fn text(words: &[Word]) -> Option<&[u8]> {
    let text = std::ffi::CStr::from_bytes_until_nul(words.as_flattened());
    Some(text.ok()?.to_bytes())
}
