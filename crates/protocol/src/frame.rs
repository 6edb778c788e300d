//! One frame on the wire.

use std::io::{self, Read, Write};

use crate::kind::{KINDS, Kind};

/// The longest payload: Linux's limit on one argument of a program.
pub const MAX_PAYLOAD: usize = 128 << 10;

/// Writes one frame, with one call so that it travels in as few packets as it can.
pub fn send(mut to: impl Write, kind: Kind, payload: &[u8]) -> io::Result<()> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
    to.write_all(&[&[kind as u8][..], &length.to_le_bytes(), payload].concat())
}

/// Reads one frame. An unknown kind or an oversized payload is [`io::ErrorKind::InvalidData`].
pub fn receive(mut from: impl Read) -> io::Result<(Kind, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let length = u32::from_le_bytes(length) as usize;
    match KINDS.iter().find(|&&known| known as u8 == kind) {
        Some(&kind) if length <= MAX_PAYLOAD => {
            let mut payload = vec![0; length];
            from.read_exact(&mut payload)?;
            Ok((kind, payload))
        }
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
