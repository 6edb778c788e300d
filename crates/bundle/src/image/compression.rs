//! Decompresses layers and archives. Media types are often wrong, so the first bytes decide.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::error::{Error, Result};

pub const BUFFER_SIZE: usize = 128 << 10;
/// The most that `zstd` itself accepts by default.
const ZSTD_WINDOW: u64 = 128 << 20;

#[derive(PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

/// Returns the compression, and the bytes that were read to find it.
pub fn detect(part: &str, input: impl Read) -> Result<(Compression, Vec<u8>)> {
    let mut start = Vec::new();
    input
        .take(10)
        .read_to_end(&mut start)
        .map_err(|cause| Error::reading(part, cause))?;
    let unsupported = |format| {
        Error::Unsupported(format!(
            "{part} is compressed with {format}; use gzip, zstd or no compression"
        ))
    };
    let compression = match start[..] {
        [0x1f, 0x8b, 8, ..] => Compression::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => return Err(unsupported("xz")),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
            return Err(unsupported("bzip2"));
        }
        _ => Compression::None,
    };
    Ok((compression, start))
}

pub fn decompress<'a>(part: &str, mut input: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let (compression, start) = detect(part, &mut input)?;
    let input = BufReader::with_capacity(BUFFER_SIZE, Cursor::new(start).chain(input));
    Ok(match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(MultiGzDecoder::new(input)),
        Compression::Zstd => {
            let mut frame = FrameDecoder::new();
            frame.set_max_window_size(ZSTD_WINDOW);
            Box::new(Zstd { input, frame })
        }
    })
}

/// Reads a series of frames. `zstd:chunked` layers have one for each file, and skippable ones.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.input) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                let mut skipped = self.input.by_ref().take(length.into());
                if io::copy(&mut skipped, &mut io::sink())? < length.into() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Ok(())
            }
            result => result.map_err(io::Error::other),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                self.frame
                    .decode_blocks(&mut self.input, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
            } else if self.input.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.start_frame()?;
            }
        }
        self.frame.read(buffer)
    }
}
