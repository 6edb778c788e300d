//! Writes the initramfs, in cpio's `newc` format.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpio::newc::{self, Builder};
use rustix::fs::FileType;
use tallyvm_protocol::SETUP;

use crate::error::{Context, Error, Result};
use crate::input::Input;
use crate::layout::{AGENT_PATH, MOUNT_POINTS};

const STANDARD_DIRECTORIES: [&str; 6] = ["/etc", "/root", "/run", "/tmp", "/var", "/var/tmp"];
const CONSOLE: &str = "/dev/console";

/// The size of an entry's header, its name's terminator, and the most padding that it can have.
const ENTRY_OVERHEAD: u64 = 110 + 1 + 3 + 3;
const PAGE_SIZE: u64 = 4096;
const WRITE: &str = "write the guest's initramfs";

/// An initramfs that holds the guest's init (the agent) and files of the host's.
///
/// It keeps only the files' paths and sizes. Their contents are read by [`write`](Self::write).
#[derive(Clone, Debug, Default)]
pub struct Archive {
    /// The key is the file's absolute path in the guest.
    files: BTreeMap<PathBuf, Input>,
    /// The frames that tell the agent how to set the guest up.
    pub(crate) setup: Vec<u8>,
}

impl Archive {
    pub(crate) fn add(&mut self, guest_path: &Path, file: &Input) -> Result<()> {
        if guest_path.to_str().is_none() {
            return file.explain(Err(io::Error::other("its path is not UTF-8; rename it")));
        }
        match self.files.insert(guest_path.into(), file.clone()) {
            Some(other) if other.path != file.path => Err(Error::Invalid(format!(
                "{} and {} would both be {} in the guest; rename one",
                other.path.display(),
                file.path.display(),
                guest_path.display()
            ))),
            _ => Ok(()),
        }
    }

    /// Returns the paths of the host's files that [`write`](Self::write) reads.
    pub fn host_paths(&self) -> impl Iterator<Item = &Path> {
        self.files.values().map(|file| file.path.as_path())
    }

    /// Returns an upper bound for the number of bytes that [`write`](Self::write) writes.
    ///
    /// Linux skips zeros after an archive, so a zeroed buffer of this size can be booted whole.
    pub fn size(&self) -> u64 {
        let headers = self
            .directories()
            .into_iter()
            .chain(self.files.keys().map(PathBuf::as_path))
            .chain([AGENT_PATH, SETUP, CONSOLE, "TRAILER!!!"].map(Path::new))
            .map(|name| name.as_os_str().len() as u64 + ENTRY_OVERHEAD);
        let contents = self.files.values().map(|file| file.size);
        let agent = tallyvm_agent::EXECUTABLE.len() + self.setup.len();
        headers
            .chain(contents)
            .fold(agent as u64, u64::saturating_add)
    }

    /// Returns an upper bound for the bytes of guest memory that the unpacked files take.
    pub fn unpacked_size(&self) -> u64 {
        self.size()
            .saturating_add(PAGE_SIZE * self.files.len() as u64)
    }

    /// Writes the archive, uncompressed. This fails if a file's size has changed since packing.
    pub fn write(&self, mut to: impl Write) -> Result<()> {
        for path in self.directories() {
            let is_shared = path == "/tmp" || path == "/var/tmp";
            let permissions = if is_shared { 0o1777 } else { 0o755 };
            let mode = FileType::Directory.as_raw_mode() | permissions;
            append(&mut to, header(path, mode), 0, |_| Ok(()))?;
        }
        let mode = FileType::CharacterDevice.as_raw_mode() | 0o600;
        let console = header(Path::new(CONSOLE), mode).rdev_major(5).rdev_minor(1);
        append(&mut to, console, 0, |_| Ok(()))?;

        for (path, permissions, bytes) in [
            (AGENT_PATH, 0o755, tallyvm_agent::EXECUTABLE),
            (SETUP, 0o600, &self.setup),
        ] {
            let mode = FileType::RegularFile.as_raw_mode() | permissions;
            let header = header(Path::new(path), mode);
            append(&mut to, header, bytes.len() as u64, |to| {
                to.write_all(bytes).context(WRITE)
            })?;
        }
        for (path, file) in &self.files {
            append(&mut to, header(path, file.mode), file.size, |to| {
                file.copy_to(to)
            })?;
        }
        newc::trailer(to).context(WRITE)?;
        Ok(())
    }

    /// Returns the directories to create. A parent sorts before its children.
    fn directories(&self) -> BTreeSet<&Path> {
        self.files
            .keys()
            .flat_map(|path| path.ancestors().skip(1))
            .chain(MOUNT_POINTS.map(Path::new))
            .chain(STANDARD_DIRECTORIES.map(Path::new))
            .filter(|path| path.parent().is_some())
            .collect()
    }
}

fn header(path: &Path, mode: u32) -> Builder {
    Builder::new(path.to_string_lossy().trim_start_matches('/')).mode(mode)
}

fn append<W: Write>(
    to: W,
    header: Builder,
    size: u64,
    write_contents: impl FnOnce(&mut newc::Writer<W>) -> Result<()>,
) -> Result<()> {
    let size = size.try_into().map_err(io::Error::other).context(WRITE)?;
    let mut writer = header.write(to, size);
    write_contents(&mut writer)?;
    writer.finish().context(WRITE)?;
    Ok(())
}

#[cfg(test)]
impl Archive {
    /// Writes the archive and reads it back. Returns the name and contents of each entry.
    pub(crate) fn unpack(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).unwrap();
        assert!(bytes.len() as u64 <= self.size());
        let mut rest = bytes.as_slice();
        let mut entries = BTreeMap::new();
        loop {
            let reader = newc::Reader::new(rest).unwrap();
            if reader.entry().is_trailer() {
                return entries;
            }
            let path = Path::new("/").join(reader.entry().name());
            rest = reader.to_writer(entries.entry(path).or_default()).unwrap();
        }
    }
}
