//! Notices that a program may have failed for want of one of the host's files.
//!
//! Its own words are the only sign that costs it nothing, so this reads the end of its output.

use std::collections::VecDeque;
use std::io::{self, Write};

const TAIL_SIZE: usize = 16 << 10;
/// How the C library, the shells, and some languages' runtimes say it, in lower case.
const COMPLAINTS: [&str; 7] = [
    "no such file or directory",
    ": not found",
    "command not found",
    "no module named",
    "cannot find module",
    "can't locate",
    "error loading",
];

/// Passes output on, and keeps the end of it.
pub struct Watched<W> {
    writer: W,
    tail: VecDeque<u8>,
}

impl<W> Watched<W> {
    pub fn new(writer: W) -> Self {
        Self {
            writer,
            tail: VecDeque::new(),
        }
    }

    pub fn tells_of_missing_file(&mut self) -> bool {
        let text = String::from_utf8_lossy(self.tail.make_contiguous()).to_ascii_lowercase();
        COMPLAINTS.iter().any(|complaint| text.contains(complaint))
    }
}

impl<W: Write> Write for Watched<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.writer.write(bytes)?;
        self.tail
            .extend(&bytes[length.saturating_sub(TAIL_SIZE)..length]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_SIZE));
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
