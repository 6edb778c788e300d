//! The host's side of a block device.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::devices::virtio::chain::Span;
use crate::error::{Context, Result};

pub const SECTOR: u64 = 512;

pub struct Disk {
    file: File,
    pub path: PathBuf,
    pub sectors: u64,
    /// It has been written since the last flush that succeeded.
    is_dirty: bool,
    /// How the first flush that failed did, if one has.
    flushed: Result<(), Errno>,
}

impl Disk {
    pub fn open(path: &Path, is_read_only: bool) -> Result<Self> {
        let open = || {
            let mut options = File::options();
            // Opening a FIFO would block. The flag means nothing to a file or a block device.
            options.custom_flags(libc::O_NONBLOCK);
            let mut file = options.read(true).write(!is_read_only).open(path)?;
            let kind = file.metadata()?.file_type();
            if kind.is_dir() || kind.is_fifo() {
                return Err(io::Error::other("it is neither a file nor a block device"));
            }
            // A block device's metadata has no size.
            let sectors = file.seek(SeekFrom::End(0))? / SECTOR;
            Ok(Self {
                file,
                path: path.into(),
                sectors,
                is_dirty: false,
                flushed: Ok(()),
            })
        };
        let advise = |error: io::Error| match error.kind() {
            kind @ (ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
                if !is_read_only =>
            {
                io::Error::new(
                    kind,
                    format!("{error}; make it writable, or attach it read-only"),
                )
            }
            _ => error,
        };
        open().map_err(advise).file_context("open the disk", path)
    }

    /// Where `length` bytes from `sector` on start, if they are whole sectors of this disk.
    pub fn locate(&self, sector: u64, length: u64) -> Option<i64> {
        let end = sector.checked_add(length / SECTOR)?;
        if end > self.sectors || !length.is_multiple_of(SECTOR) {
            return None;
        }
        (sector * SECTOR).try_into().ok()
    }

    pub fn read(&self, data: Span<'_>, offset: i64) -> Result<(), Errno> {
        transfer_all(data, offset, |data, at| {
            data.read_from(&self.file, Some(at))
        })
    }

    pub fn write(&mut self, data: Span<'_>, offset: i64) -> Result<(), Errno> {
        self.is_dirty = true;
        transfer_all(data, offset, |data, at| data.write_to(&self.file, Some(at)))
    }

    /// Linux reports a lost write only once, so after a failure no success could be believed.
    pub fn flush(&mut self) -> Result<(), Errno> {
        self.flushed?;
        self.flushed = self.sync();
        self.flushed
    }

    /// Saves what can be saved, even after a flush has failed.
    pub fn sync_unflushed(&mut self) -> Result<(), Errno> {
        if self.is_dirty { self.sync() } else { Ok(()) }
    }

    fn sync(&mut self) -> Result<(), Errno> {
        rustix::io::retry_on_intr(|| rustix::fs::fdatasync(&self.file))?;
        self.is_dirty = false;
        Ok(())
    }
}

fn transfer_all(
    mut data: Span<'_>,
    mut offset: i64,
    transfer: impl Fn(&Span<'_>, i64) -> Result<usize, Errno>,
) -> Result<(), Errno> {
    while !data.is_empty() {
        match transfer(&data, offset)? {
            // Someone has made the file shorter.
            0 => return Err(Errno::IO),
            moved if moved == data.len() => break,
            moved => {
                data.skip(moved).map_err(|_| Errno::IO)?;
                offset = offset.saturating_add_unsigned(moved as u64);
            }
        }
    }
    Ok(())
}
