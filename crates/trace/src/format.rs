//! A trace as bytes. `docs/branch-tracing.md` has the layout.

use std::io::{self, Read, Write};

use crate::error::FormatError;
use crate::trace::{Branch, Gap, Loss, MAX_BRANCHES, Scope, Trace};

const MAGIC: [u8; 8] = *b"TALLYLBR";
const VERSION: u16 = 1;
const MISPREDICTED: u16 = 1;
const IN_INTERRUPT: u16 = 2;

// Each one's code is its index.
const SCOPES: [Scope; 2] = [Scope::Call, Scope::Syscall];
const LOSSES: [Loss; 6] = [
    Loss::Wrapped,
    Loss::Skid,
    Loss::Ambiguous,
    Loss::ContextSwitch,
    Loss::Throttled,
    Loss::BufferFull,
];

impl Trace {
    /// Writes the trace, and flushes `out`. Several traces may follow each other in one stream.
    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        let word = |value: usize| u32::try_from(value).map_err(io::Error::other);
        let mut bytes = Vec::from(MAGIC);
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend((self.scope as u16).to_le_bytes());
        bytes.extend(word(self.branches.len())?.to_le_bytes());
        bytes.extend(word(self.gaps.len())?.to_le_bytes());
        for branch in &self.branches {
            bytes.extend(branch.from.to_le_bytes());
            bytes.extend(branch.to.to_le_bytes());
            bytes.extend(branch.cycles.to_le_bytes());
            let flags = u16::from(branch.mispredicted) * MISPREDICTED
                + u16::from(branch.in_interrupt) * IN_INTERRUPT;
            bytes.extend(flags.to_le_bytes());
        }
        for gap in &self.gaps {
            bytes.extend(word(gap.position)?.to_le_bytes());
            bytes.extend((gap.cause as u32).to_le_bytes());
        }
        out.write_all(&bytes)?;
        out.flush()
    }

    /// Reads the next trace and nothing beyond it, or returns `None` at the end of the input.
    ///
    /// The input need not be trusted: memory grows only as bytes arrive, and no trace has more than
    /// [`MAX_BRANCHES`]. This makes many small reads, so wrap a file in a `BufReader`.
    pub fn read_from(mut input: impl Read) -> Result<Option<Self>, FormatError> {
        let input = &mut input;
        let mut magic = Vec::new();
        let read = input.take(MAGIC.len() as u64).read_to_end(&mut magic);
        if read.map_err(FormatError::Io)? == 0 {
            return Ok(None);
        }
        if !MAGIC.starts_with(&magic) {
            return Err(FormatError::NotATrace);
        }
        let version = u16::from_le_bytes(field(input)?);
        if version != VERSION {
            return Err(FormatError::Version(version));
        }
        let scope = SCOPES.get(usize::from(u16::from_le_bytes(field(input)?)));
        let mut trace = Self::new(*scope.ok_or(FormatError::Corrupt("an unknown scope"))?);
        let branches = number(input)?;
        let gaps = number(input)?;
        if branches > MAX_BRANCHES || gaps > branches + 1 {
            return Err(FormatError::TooLarge);
        }

        for _ in 0..branches {
            trace.branches.push(read_branch(input)?);
        }
        let mut earliest = 0;
        for _ in 0..gaps {
            let position = number(input)?;
            if !(earliest..=branches).contains(&position) {
                return Err(FormatError::Corrupt("a gap out of place"));
            }
            earliest = position + 1;
            let cause = LOSSES.get(number(input)?);
            let cause = *cause.ok_or(FormatError::Corrupt("an unknown cause of loss"))?;
            trace.gaps.push(Gap { position, cause });
        }
        Ok(Some(trace))
    }
}

fn read_branch(input: &mut impl Read) -> Result<Branch, FormatError> {
    let from = u64::from_le_bytes(field(input)?);
    let to = u64::from_le_bytes(field(input)?);
    let cycles = u16::from_le_bytes(field(input)?);
    let flags = u16::from_le_bytes(field(input)?);
    if flags & !(MISPREDICTED | IN_INTERRUPT) != 0 {
        return Err(FormatError::Corrupt("an unknown flag"));
    }
    Ok(Branch {
        from,
        to,
        cycles,
        mispredicted: flags & MISPREDICTED != 0,
        in_interrupt: flags & IN_INTERRUPT != 0,
    })
}

fn number(input: &mut impl Read) -> Result<usize, FormatError> {
    Ok(u32::from_le_bytes(field(input)?) as usize)
}

fn field<const N: usize>(input: &mut impl Read) -> Result<[u8; N], FormatError> {
    let mut bytes = [0; N];
    match input.read_exact(&mut bytes) {
        Ok(()) => Ok(bytes),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(FormatError::Truncated),
        Err(error) => Err(FormatError::Io(error)),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn random_trace(rng: &mut Rng) -> Trace {
        let mut trace = Trace::new(rng.choice(SCOPES).unwrap());
        for _ in 0..rng.usize(..12) {
            if rng.u8(..4) == 0 {
                trace.push_gap(rng.choice(LOSSES).unwrap());
            } else {
                trace.branches.push(Branch {
                    from: rng.u64(..),
                    to: rng.u64(..),
                    cycles: rng.u16(..),
                    mispredicted: rng.bool(),
                    in_interrupt: rng.bool(),
                });
            }
        }
        trace
    }

    fn bytes_of(trace: &Trace) -> Vec<u8> {
        let mut bytes = Vec::new();
        trace.write_to(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn version_1_stays_as_documented() {
        let bytes = b"TALLYLBR\x01\0\x01\0\x01\0\0\0\x01\0\0\0\
            \x10\0\0\0\0\0\0\0\x20\0\0\0\0\0\0\0\x07\0\x01\0\
            \x01\0\0\0\x05\0\0\0";
        let trace = Trace::read_from(&bytes[..]).unwrap().unwrap();
        assert_eq!(trace.scope(), Scope::Syscall);
        assert_eq!(
            trace.to_string(),
            "0x10 -> 0x20 cycles=7 mispredicted\n\
             records lost after 1 branches: the buffer was full; give the tracer more capacity\n"
        );
        assert_eq!(bytes_of(&trace), bytes);
    }

    #[test]
    fn a_stream_of_traces_comes_back() {
        let mut rng = Rng::with_seed(1);
        let traces = Vec::from_iter((0..500).map(|_| random_trace(&mut rng)));
        let bytes = Vec::from_iter(traces.iter().flat_map(bytes_of));
        let mut input = &bytes[..];
        for trace in traces {
            assert_eq!(Trace::read_from(&mut input).unwrap(), Some(trace));
        }
        assert_eq!(Trace::read_from(input).unwrap(), None);
    }

    #[test]
    fn a_trace_cut_anywhere_is_refused() {
        let mut rng = Rng::with_seed(2);
        for _ in 0..50 {
            let bytes = bytes_of(&random_trace(&mut rng));
            for length in 1..bytes.len() {
                let read = Trace::read_from(&bytes[..length]);
                assert!(matches!(read, Err(FormatError::Truncated)), "{read:?}");
            }
        }
    }

    #[test]
    fn damaged_bytes_are_refused_or_are_exactly_some_trace() {
        let mut rng = Rng::with_seed(3);
        let mut accepted = 0;
        let mut refused = 0;
        for _ in 0..20_000 {
            let mut bytes = bytes_of(&random_trace(&mut rng));
            for _ in 0..rng.u8(1..4) {
                let place = rng.usize(..bytes.len());
                bytes[place] = if rng.bool() { rng.u8(..) } else { rng.u8(..8) };
            }
            let mut rest = &bytes[..];
            let Ok(trace) = Trace::read_from(&mut rest) else {
                refused += 1;
                continue;
            };
            accepted += 1;
            let trace = trace.unwrap();
            assert_eq!([&bytes_of(&trace), rest].concat(), bytes);
            assert!(trace.gaps.is_sorted_by(|a, b| a.position < b.position));
            assert!(
                trace
                    .gaps
                    .iter()
                    .all(|gap| gap.position <= trace.branches.len())
            );
        }
        assert!(accepted > 1000 && refused > 1000, "{accepted} {refused}");
    }

    #[test]
    fn the_header_alone_decides_a_refusal_of_size_or_version() {
        let read = |version: u16, branches: usize, gaps: u32| {
            let mut header = [&MAGIC[..], &version.to_le_bytes(), &[0, 0]].concat();
            header.extend(u32::try_from(branches).unwrap().to_le_bytes());
            header.extend(gaps.to_le_bytes());
            Trace::read_from(&header[..]).unwrap_err()
        };
        assert!(matches!(read(1, MAX_BRANCHES, 0), FormatError::Truncated));
        assert!(matches!(
            read(1, MAX_BRANCHES + 1, 0),
            FormatError::TooLarge
        ));
        assert!(matches!(read(1, 1, 3), FormatError::TooLarge));
        assert!(matches!(read(2, 0, 0), FormatError::Version(2)));
        let text = Trace::read_from(&b"hello"[..]);
        assert!(matches!(text, Err(FormatError::NotATrace)));
    }
}
