//! Frames whose payloads are texts and paths, with a NUL between each two.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::frame::{MAX_PAYLOAD, send};
use crate::kind::Kind;

/// Collects such frames.
#[derive(Debug, Default)]
pub struct Frames {
    bytes: Vec<u8>,
    has_bad_field: bool,
}

impl Frames {
    /// Adds a frame. If it cannot be encoded, [`finish`](Self::finish) says so.
    pub fn add<T: AsRef<OsStr>>(&mut self, kind: Kind, fields: impl IntoIterator<Item = T>) {
        let fields = Vec::from_iter(fields);
        let fields = Vec::from_iter(fields.iter().map(|field| field.as_ref().as_bytes()));
        let payload = fields.join(&0);
        self.has_bad_field |= payload.len() >= MAX_PAYLOAD
            || fields.iter().any(|field| field.contains(&0))
            || send(&mut self.bytes, kind, &payload).is_err();
    }

    /// Returns the frames as they go on the wire.
    pub fn finish(self) -> Result<Vec<u8>, &'static str> {
        if self.has_bad_field {
            return Err("an argument or a path holds a NUL byte, or is 128 KiB or longer");
        }
        Ok(self.bytes)
    }
}
