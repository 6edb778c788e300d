//! The formats in which distributions compress kernels and modules.

use std::io::{self, Read};

use ruzstd::decoding::StreamingDecoder;

/// Many times any kernel. It bounds the memory that a damaged file can take.
const MAX_SIZE: u64 = 1 << 30;

const GZIP: &[u8] = b"\x1f\x8b";
const LZ4_LEGACY: &[u8] = b"\x02\x21\x4c\x18";
const XZ: &[u8] = b"\xfd7zXZ\0";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";

/// Decompresses a bzImage's payload, which ends with the size of its content.
pub fn kernel(payload: &[u8]) -> io::Result<Vec<u8>> {
    let Some((stream, size)) = payload.split_last_chunk() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    // Only in gzip is that size a part of the format.
    let content = file(if payload.starts_with(GZIP) {
        payload
    } else {
        stream
    })?;
    if u32::try_from(content.len()) != Ok(u32::from_le_bytes(*size)) {
        return Err(io::Error::other("it does not have its stated size"));
    }
    Ok(content)
}

/// Decompresses a file, whose first bytes tell its format.
pub fn file(packed: &[u8]) -> io::Result<Vec<u8>> {
    if packed.starts_with(GZIP) {
        read_all(flate2::bufread::GzDecoder::new(packed))
    } else if packed.starts_with(LZ4_LEGACY) {
        read_all(lz4_flex::frame::FrameDecoder::new(packed))
    } else if packed.starts_with(XZ) {
        read_all(lzma_rust2::XzReader::new(packed, false))
    } else if packed.starts_with(ZSTD) {
        zstd(packed)
    } else {
        Err(io::Error::other("it is not in gzip, LZ4, xz or zstd"))
    }
}

fn zstd(packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = StreamingDecoder::new(packed).map_err(io::Error::other)?;
    let content = read_all(&mut stream)?;
    // This decoder leaves the comparison to its caller.
    let frame = stream.into_frame_decoder();
    let stated = frame.get_checksum_from_data();
    if stated.is_some() && stated != frame.get_calculated_checksum() {
        return Err(io::Error::other("its checksum is wrong"));
    }
    Ok(content)
}

fn read_all(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    let mut decoder = decoder.take(MAX_SIZE);
    decoder.read_to_end(&mut content)?;
    if decoder.limit() == 0 {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(content)
}
