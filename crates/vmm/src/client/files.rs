//! Files to and from a running guest.

use std::io::{self, Write};
use std::path::Path;

use tallyvm_protocol::{Frames, Kind, MAX_PAYLOAD};

use super::connection::Connection;
use crate::error::{Context, Error, Result};
use crate::output::OutputFile;

pub const WRITE_OUTPUT: &str = "write the output file";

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
    receive(connection, &mut contents)?.map_err(|cause| guest_file("read", path, cause))?;
    Ok(contents)
}

fn send_path(connection: &mut Connection, request: Kind, path: &Path) -> Result<()> {
    let mut frames = Frames::default();
    frames.add(request, [path]);
    let frames = frames.finish().map_err(|it| Error::Config(it.into()))?;
    connection.send_all(&frames);
    Ok(())
}

/// Takes the next file from the agent. It replaces `path` only once it is whole.
pub fn save(connection: &mut Connection, path: &Path) -> Result<()> {
    let mode = answer(connection, Kind::File, "get", path)?;
    let mut file = create_output(path, connection.parse_u32(&mode)?)?;
    receive(connection, &mut file)?.file_context(WRITE_OUTPUT, path)?;
    file.commit().file_context(WRITE_OUTPUT, path)
}

fn answer(
    connection: &mut Connection,
    expected: Kind,
    action: &'static str,
    path: &Path,
) -> Result<Vec<u8>> {
    match connection.receive()? {
        (kind, payload) if kind == expected => Ok(payload),
        (Kind::NoFile, number) => {
            let cause = match connection.parse_u32(&number)?.cast_signed() {
                libc::EINVAL if expected == Kind::File => io::Error::other("not a regular file"),
                number => io::Error::from_raw_os_error(number),
            };
            Err(guest_file(action, path, cause))
        }
        _ => Err(connection.protocol_error()),
    }
}

fn guest_file(action: &'static str, path: &Path, cause: io::Error) -> Error {
    Error::GuestFile {
        action,
        path: path.into(),
        cause,
    }
}

/// The inner error is the file's, and the outer one the call's.
fn receive(connection: &mut Connection, to: &mut impl Write) -> Result<io::Result<()>> {
    let mut size = 0;
    loop {
        let (Kind::FileData, bytes) = connection.receive()? else {
            return Err(connection.protocol_error());
        };
        size += bytes.len() as u64;
        let written = if size > connection.guest.max_file_size {
            Err(io::Error::other("it is larger than the guest's memory"))
        } else {
            to.write_all(&bytes)
        };
        if bytes.is_empty() || written.is_err() {
            return Ok(written);
        }
    }
}

/// Makes the file that will replace `path` once it is whole.
pub fn create_output(path: &Path, mode: u32) -> Result<OutputFile> {
    OutputFile::with_mode(path, mode & 0o777 | 0o600).file_context(WRITE_OUTPUT, path)
}
