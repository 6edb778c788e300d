//! The two ways in which a regular file gets new contents.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::replacement::Replacement;
use super::target::Target;
use crate::sys::signals::Deferred;

/// How a regular file gets its new contents.
pub enum Writer {
    Replacement(Replacement),
    /// No other file can take its place. It is open, and still unchanged.
    InPlace(File),
}

impl Writer {
    /// `mode` is for a new file, and is narrowed by the umask.
    pub fn open(target: &Target, mode: u32) -> io::Result<Self> {
        target.require_regular()?;
        if target.is_fixed() {
            return Self::in_place(target);
        }
        let replacement = match Replacement::new(&target.entry, mode) {
            Ok(replacement) => replacement,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Self::in_place(target).or(Err(error));
            }
            Err(error) => return Err(error),
        };
        // Somebody else has made this file for us, and expects to go on owning it.
        if let Some(existing) = &target.existing
            && replacement.take_owner_of(existing).is_err()
            && let Ok(in_place) = Self::in_place(target)
        {
            return Ok(in_place);
        }
        Ok(Self::Replacement(replacement))
    }

    pub fn in_place(target: &Target) -> io::Result<Self> {
        target.require_regular()?;
        let mut options = File::options();
        // Its links have been followed, so one that is there now was put there since.
        if !target.is_descriptor {
            options.custom_flags(libc::O_NOFOLLOW);
        }
        let file = options.read(true).write(true).open(&target.entry)?;
        Ok(Self::InPlace(file))
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Replacement(replacement) => replacement.file(),
            Self::InPlace(file) => file,
        }
    }

    /// Makes `bytes` the whole of the file.
    pub fn put(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Replacement(replacement) => {
                replacement.file().write_all_at(bytes, 0)?;
                replacement.commit()
            }
            Self::InPlace(file) => overwrite(&file, bytes),
        }
    }
}

/// Writes the end first, so that a full disk or a limit on sizes is met before anything is lost.
pub fn overwrite(file: &File, bytes: &[u8]) -> io::Result<()> {
    let _deferred = Deferred::new();
    let old_size = file.metadata()?.len();
    let last = bytes.len().saturating_sub(1);
    let split = usize::try_from(old_size).map_or(last, |size| size.min(last));
    let (front, end) = bytes.split_at(split);
    if let Err(error) = file.write_all_at(end, split as u64) {
        _ = file.set_len(old_size);
        return Err(error);
    }
    file.write_all_at(front, 0)?;
    file.set_len(bytes.len() as u64)?;
    file.sync_data()
}
