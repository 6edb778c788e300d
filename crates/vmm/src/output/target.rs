//! What a path to be written leads to.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;

/// As many as Linux follows.
pub(super) const MAX_LINKS: usize = 40;

/// The same for all paths that lead to one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
    /// For a file that is yet to be made, its name in the directory that the numbers stand for.
    name: Option<OsString>,
}

impl FileId {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            name: None,
        }
    }
}

pub struct Target {
    /// The directory entry to replace: the path, with the symbolic links at its end followed.
    pub entry: PathBuf,
    pub existing: Option<Metadata>,
    /// Whether the path stands for an open descriptor, as `/dev/stdout` does.
    pub is_descriptor: bool,
}

impl Target {
    pub fn find(path: &Path) -> io::Result<Self> {
        // The kernel goes first, because it refuses the links that it is not safe to follow.
        let existing = match fs::metadata(path) {
            Ok(metadata) => Some(metadata),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let mut target = Self {
            entry: path.into(),
            existing,
            is_descriptor: false,
        };
        for _ in 0..MAX_LINKS {
            match fs::symlink_metadata(&target.entry) {
                Ok(link) if link.is_symlink() && is_in_proc(&link) => {
                    target.is_descriptor = true;
                    break;
                }
                Ok(link) if link.is_symlink() => {
                    let next = fs::read_link(&target.entry)?;
                    target.entry = directory_of(&target.entry).join(next);
                }
                _ => break,
            }
        }
        if target.existing.is_none() && !ends_in_a_name(&target.entry) {
            return Err(Errno::NOENT.into());
        }
        Ok(target)
    }

    pub fn id(&self) -> io::Result<FileId> {
        if let Some(metadata) = &self.existing {
            return Ok(FileId::of(metadata));
        }
        let directory = fs::metadata(directory_of(&self.entry))?;
        Ok(FileId {
            name: self.entry.file_name().map(OsString::from),
            ..FileId::of(&directory)
        })
    }

    pub fn has_other_links(&self) -> bool {
        self.existing.as_ref().is_some_and(|file| file.nlink() > 1)
    }

    /// Whether it is a descriptor or a bind mount, over which nothing can be renamed.
    pub(super) fn is_fixed(&self) -> bool {
        let status = rustix::fs::statx(CWD, &self.entry, AtFlags::empty(), StatxFlags::empty());
        let attributes = status.map_or(StatxAttributes::empty(), |it| it.stx_attributes);
        self.is_descriptor || attributes.contains(StatxAttributes::MOUNT_ROOT)
    }

    pub(super) fn require_regular(&self) -> io::Result<()> {
        match &self.existing {
            Some(metadata) if !metadata.is_file() => {
                Err(io::Error::other("it exists and is not a regular file"))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn directory_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    }
}

fn is_in_proc(link: &Metadata) -> bool {
    fs::symlink_metadata("/proc/self").is_ok_and(|own| own.dev() == link.dev())
}

/// `Path` overlooks a slash or a dot at the end, and the kernel does not.
fn ends_in_a_name(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    let last = bytes.rsplit(|&byte| byte == b'/').next();
    !matches!(last, Some(b"" | b"." | b".."))
}
