//! Files to and from a running guest.

use std::io::{self, Write};
use std::path::Path;

use tallyvm_protocol::{Frames, Kind, MAX_PAYLOAD};

use super::connection::Connection;
use crate::error::{Error, Result};

pub fn write(connection: &mut Connection, path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    send_path(connection, Kind::Put, path)?;
    connection.send(Kind::File, &mode.to_le_bytes());
    for chunk in contents.chunks(MAX_PAYLOAD) {
        connection.send(Kind::FileData, chunk);
    }
    connection.send(Kind::FileData, &[]);
    answer(connection, Kind::Done, "write", path).map(drop)
}

pub fn read(connection: &mut Connection, path: &Path) -> Result<Vec<u8>> {
    send_path(connection, Kind::Get, path)?;
    answer(connection, Kind::File, "read", path)?;
    let mut contents = Vec::new();
    let mut room = connection.guest.max_file_size;
    receive(connection, &mut contents, &mut room)?
        .map_err(|cause| guest_file("read", path, cause))?;
    Ok(contents)
}

fn send_path(connection: &mut Connection, request: Kind, path: &Path) -> Result<()> {
    let mut frames = Frames::default();
    frames.add(request, [path]);
    let frames = frames.finish().map_err(|it| Error::Config(it.into()))?;
    connection.send_all(&frames);
    Ok(())
}

fn answer(
    connection: &mut Connection,
    expected: Kind,
    action: &'static str,
    path: &Path,
) -> Result<Vec<u8>> {
    match connection.receive()? {
        (kind, payload) if kind == expected => Ok(payload),
        (Kind::NoFile, number) => Err(refusal(connection, &number, action, path)?),
        _ => Err(connection.protocol_error()),
    }
}

/// The error that the payload of a `NoFile` frame stands for.
pub fn refusal(
    connection: &Connection,
    number: &[u8],
    action: &'static str,
    path: &Path,
) -> Result<Error> {
    let cause = match connection.parse_u32(number)?.cast_signed() {
        libc::EINVAL if action != "write" => io::Error::other("not a regular file"),
        number => io::Error::from_raw_os_error(number),
    };
    Ok(guest_file(action, path, cause))
}

fn guest_file(action: &'static str, path: &Path, cause: io::Error) -> Error {
    Error::GuestFile {
        action,
        path: path.into(),
        cause,
    }
}

/// Takes a file's bytes, and deducts them from `room`. The inner error is the file's, and the outer
/// one the call's.
pub fn receive(
    connection: &mut Connection,
    to: &mut impl Write,
    room: &mut u64,
) -> Result<io::Result<()>> {
    loop {
        let (Kind::FileData, bytes) = connection.receive()? else {
            return Err(connection.protocol_error());
        };
        let Some(left) = room.checked_sub(bytes.len() as u64) else {
            return Ok(Err(io::Error::other(
                "it is larger than the guest's memory",
            )));
        };
        *room = left;
        let written = to.write_all(&bytes);
        if bytes.is_empty() || written.is_err() {
            return Ok(written);
        }
    }
}
