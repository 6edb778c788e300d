//! Copies files to and from the host.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use tallyvm_protocol::{Kind, MAX_PAYLOAD, receive, send};

use crate::ffi::{EFBIG, EINVAL, ENOMEM};
use crate::{memory, sys};

/// Creates the directories above `path`. A failure is ignored here, because using the path then
/// fails with a better message.
pub fn make_parent(path: &Path) {
    if let Some(parent) = path.parent() {
        _ = fs::create_dir_all(parent);
    }
}

/// Sends the host the file at `path`, or the reason why it cannot be read.
pub fn get(host: &File, path: &Path, max_size: u64) -> io::Result<()> {
    let (file, mode) = match open_regular(path, max_size) {
        Ok(opened) => opened,
        Err(error) => return send(host, Kind::NoFile, &sys::errno_bytes(&error)),
    };
    send(host, Kind::File, &mode.to_le_bytes())?;
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        // Fill the frame first. Files in /proc give one page per read, which would be a packet
        // each.
        let mut chunk = Read::take(&file, MAX_PAYLOAD as u64);
        chunk.read_to_end(&mut buffer)?;
        send(host, Kind::FileData, &buffer)?;
        if buffer.is_empty() {
            return Ok(());
        }
    }
}

/// Returns the file and its mode. It checks the type first, because opening a FIFO would block.
fn open_regular(path: &Path, max_size: u64) -> io::Result<(File, u32)> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::from_raw_os_error(EINVAL));
    }
    if metadata.len() > max_size {
        return Err(io::Error::from_raw_os_error(EFBIG));
    }
    if !memory::has_memory_to_read(path, &metadata) {
        return Err(io::Error::from_raw_os_error(ENOMEM));
    }
    Ok((File::open(path)?, metadata.mode()))
}

/// Receives a file from the host, and writes it to `path`.
pub fn put(host: &File, path: &Path) -> io::Result<()> {
    let (_, mode) = receive(host)?;
    let mode = u32::from_le_bytes(mode.try_into().or(Err(io::ErrorKind::InvalidData))?);
    match receive_file(host, path, mode) {
        Ok(()) => send(host, Kind::Done, &[]),
        Err(error) => send(host, Kind::NoFile, &sys::errno_bytes(&error)),
    }
}

fn receive_file(host: &File, path: &Path, mode: u32) -> io::Result<()> {
    make_parent(path);
    let mut file = File::create(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    while let (Kind::FileData, bytes) = receive(host)?
        && !bytes.is_empty()
    {
        file.write_all(&bytes)?;
    }
    Ok(())
}
