//! The state file: a header, and then [`State`] as CBOR.

use std::cmp::Ordering;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use tallyvm_bundle::Input;

use super::state::State;
use super::version_1::StateV1;
use crate::error::{Error, Result, printable};
use crate::sys::to_usize;

/// Three little-endian words of 32 bits follow: the version, the size of the rest, and its CRC-32.
const MAGIC: [u8; 8] = *b"TALLYVM\0";
pub const VERSION: u32 = 2;
/// The largest machine takes less than half of this.
const MAX_SIZE: u64 = 1 << 20;

pub fn encode(state: &State) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    ciborium::into_writer(state, &mut body).map_err(io::Error::other)?;
    with_header(&body)
}

fn with_header(body: &[u8]) -> io::Result<Vec<u8>> {
    let size = u32::try_from(body.len()).map_err(io::Error::other)?;
    let words = [VERSION, size, crc32fast::hash(body)].map(u32::to_le_bytes);
    Ok([&MAGIC, words.as_flattened(), body].concat())
}

/// Also returns the file's version.
pub fn read(path: &Path) -> Result<(u32, State)> {
    let input = Input::check(path, "read the snapshot")?;
    let mut bytes = Vec::with_capacity(to_usize(input.size.min(MAX_SIZE)));
    input.explain(input.open()?.take(MAX_SIZE).read_to_end(&mut bytes))?;
    decode(&bytes).map_err(|problem| Error::snapshot(path, problem))
}

fn decode(bytes: &[u8]) -> Result<(u32, State), String> {
    let truncated = || format!("it is truncated, at {} bytes; copy it again", bytes.len());
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(
            "it is not the state of a tallyvm snapshot; give the smaller of the two \
            files, and none of Firecracker's own"
                .into(),
        );
    }
    let (header, body) = bytes.split_first_chunk::<20>().ok_or_else(truncated)?;
    let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
    let version = word(2);
    let size = word(3) as usize;
    let checksum = word(4);
    if !(1..=VERSION).contains(&version) {
        return Err(format!(
            "its format has version {version}, and this release reads up to {VERSION}; use a newer \
             tallyvm"
        ));
    }
    match (crc32fast::hash(body) == checksum, body.len().cmp(&size)) {
        (true, Ordering::Equal) => {}
        (false, Ordering::Less) => return Err(truncated()),
        _ => return Err(damaged("its checksum or its size is wrong")),
    }
    let state = match version {
        1 => parse::<StateV1>(body)?.upgrade(),
        _ => Some(parse(body)?),
    };
    let Some(state) = state.filter(State::is_consistent) else {
        return Err(damaged("its parts do not agree"));
    };
    let checked = state.machine.check();
    checked.map_err(|error| damaged(&error.to_string()))?;
    Ok((version, state))
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    // The buffer must hold the largest of KVM's structures.
    ciborium::de::from_reader_with_buffer(body, &mut [0; 8192])
        .map_err(|error| damaged(&printable(error.to_string().as_bytes())))
}

fn damaged(how: &str) -> String {
    format!("it is damaged ({how}); copy it again, or take a new one")
}

/// No file, even one with a true checksum, is the end of the process.
#[cfg(feature = "fuzzing")]
pub fn exercise(input: &[u8]) {
    _ = decode(input);
    _ = with_header(input).map(|file| decode(&file));
}
