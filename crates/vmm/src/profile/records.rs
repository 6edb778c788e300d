//! The records of perf's ring buffer, as perf_event_open(2) describes them.

use perf_event_open_sys::bindings as perf;

/// What a sample holds. Every other record ends with the process, the thread and the time.
pub const SAMPLE_FIELDS: u64 = (perf::PERF_SAMPLE_IP
    | perf::PERF_SAMPLE_TID
    | perf::PERF_SAMPLE_TIME
    | perf::PERF_SAMPLE_PERIOD
    | perf::PERF_SAMPLE_CALLCHAIN) as u64;

pub type Word = [u8; 8];

pub struct Record<'a> {
    pub bytes: &'a [u8],
    pub time: u64,
    pub meaning: Meaning<'a>,
}

#[cfg_attr(not(feature = "flame-graph"), allow(dead_code))]
pub enum Meaning<'a> {
    /// The innermost address comes first.
    Sample {
        process: u32,
        period: u64,
        stack: &'a [Word],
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
    Other,
}

/// Stops at the first record that is not whole, or not of its kind's shape.
pub fn parse(bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
    let mut rest: &[Word] = bytes.as_chunks().0;
    std::iter::from_fn(move || {
        let &[a, b, c, d, misc @ .., low, high] = rest.first()?;
        let size = usize::from(u16::from_le_bytes([low, high]));
        let words = rest.split_off(..size / 8).filter(|_| size % 8 == 0)?;
        let (kind, misc) = (u32::from_le_bytes([a, b, c, d]), u16::from_le_bytes(misc));
        let (time, meaning) = read(kind, misc.into(), words.get(1..)?)?;
        Some(Record {
            bytes: words.as_flattened(),
            time: u64::from_le_bytes(*time),
            meaning,
        })
    })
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
                stack,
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
        (perf::PERF_RECORD_EXIT | perf::PERF_RECORD_THROTTLE | perf::PERF_RECORD_UNTHROTTLE, _) => {
            Meaning::Other
        }
        _ => return None,
    };
    Some((body.last()?, meaning))
}

fn text(words: &[Word]) -> Option<&[u8]> {
    let text = std::ffi::CStr::from_bytes_until_nul(words.as_flattened());
    Some(text.ok()?.to_bytes())
}
