//! Files to and from the host.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::protocol::{self, Kind, receive, send};
use crate::{memory, sys};

/// A failure shows later, and with a better message, when the path is used.
pub fn make_parent(path: &Path) {
    _ = path.parent().map(fs::create_dir_all);
}

pub fn get(host: &File, path: &Path, max_size: u64) -> io::Result<()> {
    let (mut file, mode) = match open_regular(path, max_size) {
        Ok(opened) => opened,
        Err(error) => return send(host, Kind::NoFile, &sys::number(&error)),
    };
    send(host, Kind::File, &mode.to_le_bytes())?;
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        // The files of /proc come a page at a time, which would be a packet each.
        (Read::by_ref(&mut file).take(protocol::MAX_PAYLOAD as u64)).read_to_end(&mut buffer)?;
        send(host, Kind::FileData, &buffer)?;
        if buffer.is_empty() {
            return Ok(());
        }
    }
}

/// Looks before it opens, since opening a FIFO would block.
fn open_regular(path: &Path, max_size: u64) -> io::Result<(File, u32)> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::from_raw_os_error(sys::EINVAL));
    }
    if metadata.len() > max_size {
        return Err(io::Error::from_raw_os_error(sys::EFBIG));
    }
    if !memory::has_room_to_read(path, &metadata) {
        return Err(io::Error::from_raw_os_error(sys::ENOMEM));
    }
    Ok((File::open(path)?, metadata.mode()))
}

pub fn put(host: &File, path: &Path) -> io::Result<()> {
    let (_, mode) = receive(host)?;
    let mode = u32::from_le_bytes(mode.try_into().or(Err(io::ErrorKind::InvalidData))?);
    let write = || {
        make_parent(path);
        let mut file = File::create(path)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        while let (Kind::FileData, bytes) = receive(host)?
            && !bytes.is_empty()
        {
            file.write_all(&bytes)?;
        }
        io::Result::Ok(())
    };
    match write() {
        Ok(()) => send(host, Kind::Done, &[]),
        Err(error) => send(host, Kind::NoFile, &sys::number(&error)),
    }
}
