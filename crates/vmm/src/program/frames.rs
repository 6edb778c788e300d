//! Frames for the agent whose payloads are texts and paths.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use tallyvm_agent::protocol::{self, Kind};

#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    has_bad_field: bool,
}

impl Frames {
    pub fn add<T: AsRef<OsStr>>(&mut self, kind: Kind, fields: impl IntoIterator<Item = T>) {
        let fields = Vec::from_iter(fields);
        let fields = Vec::from_iter(fields.iter().map(|field| field.as_ref().as_bytes()));
        let payload = fields.join(&0);
        self.has_bad_field |= payload.len() >= protocol::MAX_PAYLOAD
            || fields.iter().any(|field| field.contains(&0))
            || protocol::send(&mut self.bytes, kind, &payload).is_err();
    }

    pub fn finish(self) -> Result<Vec<u8>, &'static str> {
        match self.has_bad_field {
            true => Err("an argument or a path holds a NUL byte, or is 128 KiB or longer"),
            false => Ok(self.bytes),
        }
    }
}
