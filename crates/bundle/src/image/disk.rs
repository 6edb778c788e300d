//! Writes a disk from its start to its end.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::compression::BUFFER_SIZE;
use super::error::{Error, Result};

pub const BLOCK_SIZE: usize = 4096;

pub struct Disk<'a> {
    cache: &'a Path,
    output: BufWriter<File>,
    position: u64,
}

impl<'a> Disk<'a> {
    /// Leaves the first block for [`Self::finish`]. Errors name `cache`.
    pub fn new(cache: &'a Path, file: File) -> Result<Self> {
        let mut disk = Self {
            cache,
            output: BufWriter::with_capacity(BUFFER_SIZE, file),
            position: 0,
        };
        disk.write(&[0; BLOCK_SIZE])?;
        Ok(disk)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Moves on to the start of a block, unless it is at one, and returns that block's number.
    pub fn start_block(&mut self) -> Result<u32> {
        self.zero_until(self.position.next_multiple_of(BLOCK_SIZE as u64))?;
        u32::try_from(self.position / BLOCK_SIZE as u64)
            .map_err(|_| self.failed(io::ErrorKind::FileTooLarge.into()))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        self.output
            .write_all(bytes)
            .map_err(|cause| self.failed(cause))
    }

    /// A long gap becomes a hole in the host's file.
    pub fn zero_until(&mut self, position: u64) -> Result<()> {
        let gap = usize::try_from(position - self.position).unwrap_or(usize::MAX);
        if let Some(zeros) = [0; BLOCK_SIZE].get(..gap) {
            return self.write(zeros);
        }
        self.position = position;
        let moved = self.output.seek(SeekFrom::Start(position));
        moved.map(drop).map_err(|cause| self.failed(cause))
    }

    /// Writes the first bytes, and makes the whole durable, so that a crash leaves no torn disk.
    pub fn finish(mut self, start: &[u8]) -> Result<()> {
        self.output
            .flush()
            .and_then(|()| self.output.get_ref().write_all_at(start, 0))
            .and_then(|()| self.output.get_ref().sync_all())
            .map_err(|cause| self.failed(cause))
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::writing(self.cache, cause)
    }
}
