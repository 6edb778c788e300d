//! cpio's `newc` format, as Linux's "initramfs buffer format" document describes it.
//!
//! The `cpio` crate would do, but it takes only names that are UTF-8.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub const TRAILER: &str = "TRAILER!!!";
const HEADER_SIZE: usize = 110;
/// The size of an entry's header, its name's terminator, and the most padding that it can have.
pub const ENTRY_OVERHEAD: u64 = HEADER_SIZE as u64 + 1 + 3 + 3;

#[derive(Default)]
pub struct Header {
    pub mode: u32,
    pub modified: u32,
    pub size: u64,
    /// Entries that have the same one are hard links. The first holds the contents.
    pub shared_inode: Option<u32>,
    /// A device's major and minor number.
    pub device: (u32, u32),
}

impl Header {
    pub fn new(mode: u32, size: u64) -> Self {
        Self {
            mode,
            size,
            ..Self::default()
        }
    }

    /// The contents must follow, and then [`pad`](Self::pad).
    pub fn write(&self, path: &Path, to: &mut impl Write) -> io::Result<()> {
        let name = path
            .strip_prefix("/")
            .unwrap_or(path)
            .as_os_str()
            .as_bytes();
        let size = u32::try_from(self.size).map_err(io::Error::other)?;
        let name_size = u32::try_from(name.len() + 1).map_err(io::Error::other)?;
        let inode = self.shared_inode.unwrap_or(0);
        let links = if self.shared_inode.is_some() { 2 } else { 1 };
        let Self { mode, modified, .. } = self;
        let (major, minor) = self.device;
        let zero = "00000000";
        let mut bytes = format!(
            "070701{inode:08x}{mode:08x}{zero}{zero}{links:08x}{modified:08x}{size:08x}\
             {zero}{zero}{major:08x}{minor:08x}{name_size:08x}{zero}"
        )
        .into_bytes();
        bytes.extend(name);
        bytes.resize((HEADER_SIZE + name.len() + 1).next_multiple_of(4), 0);
        to.write_all(&bytes)
    }

    pub fn pad(&self, to: &mut impl Write) -> io::Result<()> {
        let length = self.size.next_multiple_of(4) - self.size;
        io::copy(&mut io::Read::take(io::repeat(0), length), to).map(drop)
    }
}
