//! Reads a tar stream, by feeding `tar_core`'s parser.

use std::io::{self, Read, Seek, SeekFrom};

use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, Header, PaxExtensions, SparseEntry};

use super::error::{Cause, Error, Result};
use super::limits;

const BLOCK: usize = 512;

/// An entry's headers.
pub struct Member {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub target: Vec<u8>,
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    pub seconds: i64,
    pub nanoseconds: u32,
    pub major: u32,
    pub minor: u32,
    pub attributes: Vec<(Vec<u8>, Vec<u8>)>,
    /// The file's size, with its holes.
    pub size: u64,
    /// Where the stored bytes belong in the file: in order, apart, and within its size.
    pub extents: Vec<SparseEntry>,
}

pub struct Reader<'a, R> {
    part: &'a str,
    input: R,
    parser: Parser,
    /// Bytes that were read ahead, of which the first `used` are done with.
    ahead: Vec<u8>,
    used: usize,
    /// What is left of the current entry.
    data: u64,
    padding: u64,
}

impl<'a, R: Read> Reader<'a, R> {
    pub fn new(part: &'a str, input: R) -> Self {
        let mut parser = Parser::new(Limits {
            max_sparse_entries: 100_000,
            ..Limits::default()
        });
        // Otherwise it refuses times before 1970.
        parser.set_ignore_pax_errors(true);
        parser.set_allow_empty_path(true);
        Self {
            part,
            input,
            parser,
            ahead: Vec::new(),
            used: 0,
            data: 0,
            padding: 0,
        }
    }

    /// Skips what is left of the current entry, and reads the next one's headers.
    pub fn next(&mut self) -> Result<Option<Member>> {
        let part = self.part;
        self.skip().map_err(|cause| Error::reading(part, cause))?;
        loop {
            let available = &self.ahead[self.used..];
            check_extension_sizes(available)?;
            let event = self.parser.parse(available);
            let mut member;
            let stored;
            match event.map_err(|cause| Error::damaged(part, cause))? {
                ParseEvent::NeedData { min_bytes } => {
                    if self.read_ahead(min_bytes)? {
                        continue;
                    }
                    // Some tools omit the two zero blocks at the end.
                    if self.ahead.iter().all(|&byte| byte == 0) {
                        return Ok(None);
                    }
                    return Err(Error::damaged(part, "it ends within a tar header"));
                }
                ParseEvent::End { .. } => return Ok(None),
                // Container runtimes ignore these too.
                ParseEvent::GlobalExtensions { consumed, .. } => {
                    self.used += consumed;
                    continue;
                }
                ParseEvent::Entry { consumed, entry } => {
                    self.used += consumed;
                    member = Member::new(entry);
                    stored = member.size;
                }
                ParseEvent::SparseEntry {
                    consumed,
                    entry,
                    sparse_map,
                    real_size,
                } => {
                    self.used += consumed;
                    member = Member::new(entry);
                    stored = member.size;
                    member.size = real_size;
                    member.extents = sparse_map;
                }
            }
            limits::SIZE.check(member.size)?;
            limits::PATH.check(member.path.len())?;
            limits::PATH.check(member.target.len())?;
            member
                .check_extents(stored)
                .map_err(|cause| Error::damaged(part, cause))?;
            self.data = stored;
            self.padding = stored.next_multiple_of(BLOCK as u64) - stored;
            return Ok(Some(member));
        }
    }

    /// Returns false at the end of the input.
    fn read_ahead(&mut self, wanted: usize) -> Result<bool> {
        self.ahead.drain(..self.used);
        self.used = 0;
        let available = self.ahead.len();
        limits::HEADER.check(wanted.max(available))?;
        // The parser starts afresh each time, so doubling keeps its work linear.
        let more = wanted.saturating_sub(available).max(available).max(BLOCK);
        let read = self
            .input
            .by_ref()
            .take(more as u64)
            .read_to_end(&mut self.ahead);
        Ok(read.map_err(|cause| Error::reading(self.part, cause))? > 0)
    }

    fn skip(&mut self) -> io::Result<()> {
        if self.data > 0 {
            io::copy(self, &mut io::sink())?;
        }
        // `umoci insert` does not pad its last file, so the input may end here.
        let mut padding = [0; BLOCK];
        while self.padding > 0 {
            match self.read_at_most(self.padding, &mut padding)? {
                0 => self.padding = 0,
                length => self.padding -= length as u64,
            }
        }
        Ok(())
    }

    fn read_at_most(&mut self, most: u64, buffer: &mut [u8]) -> io::Result<usize> {
        if self.used == self.ahead.len() {
            return self.input.by_ref().take(most).read(buffer);
        }
        let length = self.ahead[self.used..].take(most).read(buffer)?;
        self.used += length;
        Ok(length)
    }
}

impl<R: Read + Seek> Reader<'_, R> {
    /// Passes the current entry's data without reading it, and returns where it starts.
    pub fn seek_past_data(&mut self) -> io::Result<u64> {
        let start = self.input.stream_position()? - (self.ahead.len() - self.used) as u64;
        let end = start + self.data + self.padding;
        self.input.seek(SeekFrom::Start(end))?;
        self.used = self.ahead.len();
        self.data = 0;
        self.padding = 0;
        Ok(start)
    }
}

/// Reads the current entry's stored bytes.
impl<R: Read> Read for Reader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.data == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let length = self.read_at_most(self.data, buffer)?;
        if length == 0 {
            return Err(io::Error::other("it ends within a file"));
        }
        self.data -= length as u64;
        Ok(length)
    }
}

/// The parser adds up the sizes of extension headers before it checks them, which could overflow.
fn check_extension_sizes(mut input: &[u8]) -> Result<()> {
    while let Some((block, rest)) = input.split_first_chunk::<BLOCK>() {
        let header = Header::from_bytes(block);
        let size = match header.entry_type() {
            EntryType::GnuLongName | EntryType::GnuLongLink | EntryType::XHeader
                if header.verify_checksum().is_ok() =>
            {
                header.entry_size().unwrap_or(0)
            }
            _ if *block == [0; BLOCK] => 0,
            _ => break,
        };
        limits::HEADER.check(size)?;
        let size = usize::try_from(size.next_multiple_of(BLOCK as u64)).unwrap_or(usize::MAX);
        input = rest.get(size..).unwrap_or_default();
    }
    Ok(())
}

impl Member {
    fn new(entry: ParsedEntry) -> Self {
        let kind = match entry.entry_type {
            // The oldest archives mark a directory only by its name.
            EntryType::Regular if entry.path.ends_with(b"/") && entry.size == 0 => {
                EntryType::Directory
            }
            EntryType::Continuous | EntryType::GnuSparse => EntryType::Regular,
            kind => kind,
        };
        // No data follows the other kinds, whatever size their header gives.
        let has_data = matches!(kind, EntryType::Regular | EntryType::Other(_));
        let size = if has_data { entry.size } else { 0 };
        let time = PaxExtensions::new(entry.pax.unwrap_or_default())
            .map_while(|record| record.ok())
            .filter(|record| record.key_bytes() == b"mtime")
            .last()
            .and_then(|record| parse_time(record.value().ok()?));
        let attributes = entry.xattrs.into_iter();
        Self {
            kind,
            path: entry.path.into(),
            target: entry.link_target.unwrap_or_default().into(),
            mode: entry.mode,
            uid: entry.uid,
            gid: entry.gid,
            seconds: time.map_or(entry.mtime.cast_signed(), |time| time.0),
            nanoseconds: time.map_or(0, |time| time.1),
            major: entry.dev_major.unwrap_or(0),
            minor: entry.dev_minor.unwrap_or(0),
            attributes: attributes
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            size,
            extents: vec![SparseEntry {
                offset: 0,
                length: size,
            }],
        }
    }

    fn check_extents(&self, stored: u64) -> std::result::Result<(), Cause> {
        let problem = "a sparse file's map does not fit its data";
        let mut end = 0;
        let mut total = 0;
        for extent in &self.extents {
            if extent.offset < end || extent.offset.saturating_add(extent.length) > self.size {
                return Err(problem.into());
            }
            end = extent.offset + extent.length;
            total += extent.length;
        }
        if total != stored {
            return Err(problem.into());
        }
        Ok(())
    }
}

/// Parses a decimal time into seconds, rounded down, and nanoseconds.
fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    if whole.starts_with('-') && nanoseconds > 0 {
        return Some((seconds.checked_sub(1)?, 1_000_000_000 - nanoseconds));
    }
    Some((seconds, nanoseconds))
}

/// Drops empty components, `.` and `..` from a path, without looking at any file. As in other
/// container runtimes, `..` stops at the root.
pub fn clean(path: &[u8]) -> Vec<u8> {
    let mut components = Vec::new();
    for component in path.split(|&byte| byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => _ = components.pop(),
            name => components.push(name),
        }
    }
    components.join(&b'/')
}

/// Splits a clean path into its directory and its last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}
