//! The initramfs that carries the agent and a program's files.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpio::newc::{self, Builder};
use tallyvm_protocol::SETUP;

use super::AGENT_PATH;
use crate::error::{Context, Error, Result};
use crate::input::Input;

/// The agent mounts these, which hides whatever the archive has put there.
pub const MOUNT_POINTS: [&str; 3] = ["/dev", "/proc", "/sys"];
const STANDARD_DIRECTORIES: [&str; 6] = ["/etc", "/root", "/run", "/tmp", "/var", "/var/tmp"];

/// An entry's header, its name's terminator, and the most padding that it can have.
const ENTRY_OVERHEAD: u64 = 110 + 1 + 3 + 3;
const WRITE: &str = "write the guest's initramfs";

#[derive(Clone, Debug, Default)]
pub struct Archive {
    /// By their absolute paths in the guest.
    files: BTreeMap<PathBuf, Input>,
    /// The frames that the agent obeys first.
    pub(super) setup: Vec<u8>,
}

impl Archive {
    pub fn add(&mut self, guest_path: &Path, file: &Input) -> Result<()> {
        if guest_path.to_str().is_none() {
            return file.explain(Err(io::Error::other("its path is not UTF-8; rename it")));
        }
        match self.files.insert(guest_path.into(), file.clone()) {
            Some(other) if other.path != file.path => Err(Error::Config(format!(
                "{} and {} would both be {} in the guest; rename one",
                other.path.display(),
                file.path.display(),
                guest_path.display()
            ))),
            _ => Ok(()),
        }
    }

    pub fn host_paths(&self) -> impl Iterator<Item = &Path> {
        self.files.values().map(|file| file.path.as_path())
    }

    /// An upper bound. Linux skips the zeros that follow an archive.
    pub fn size(&self) -> u64 {
        let names = (self.directories().into_iter())
            .chain(self.files.keys().map(PathBuf::as_path))
            .chain([AGENT_PATH, SETUP, "/dev/console", "TRAILER!!!"].map(Path::new))
            .map(|name| name.as_os_str().len() as u64 + ENTRY_OVERHEAD);
        let contents = self.files.values().map(|file| file.size);
        let own = tallyvm_agent::EXECUTABLE.len() + self.setup.len();
        (names.chain(contents)).fold(own as u64, u64::saturating_add)
    }

    /// An upper bound for the memory that it takes when it is unpacked.
    pub fn unpacked_size(&self) -> u64 {
        self.size().saturating_add(4096 * self.files.len() as u64)
    }

    pub fn write(&self, mut to: impl Write) -> Result<()> {
        for path in self.directories() {
            let is_shared = path == "/tmp" || path == "/var/tmp";
            let mode = if is_shared { 0o1777 } else { 0o755 };
            append(&mut to, entry(path, libc::S_IFDIR | mode), 0, |_| Ok(()))?;
        }
        let console = entry("/dev/console".as_ref(), libc::S_IFCHR | 0o600);
        append(&mut to, console.rdev_major(5).rdev_minor(1), 0, |_| Ok(()))?;

        for (path, mode, bytes) in [
            (AGENT_PATH, 0o755, tallyvm_agent::EXECUTABLE),
            (SETUP, 0o600, &self.setup),
        ] {
            let header = entry(path.as_ref(), libc::S_IFREG | mode);
            append(&mut to, header, bytes.len() as u64, |to| {
                to.write_all(bytes).context(WRITE)
            })?;
        }
        for (path, file) in &self.files {
            append(&mut to, entry(path, file.mode), file.size, |to| {
                file.copy_to(to)
            })?;
        }
        newc::trailer(to).map(drop).context(WRITE)
    }

    /// Each comes before those inside it.
    fn directories(&self) -> BTreeSet<&Path> {
        (self.files.keys())
            .flat_map(|path| path.ancestors().skip(1))
            .chain(MOUNT_POINTS.map(Path::new))
            .chain(STANDARD_DIRECTORIES.map(Path::new))
            .filter(|path| path.parent().is_some())
            .collect()
    }
}

fn entry(path: &Path, mode: u32) -> Builder {
    Builder::new(path.to_string_lossy().trim_start_matches('/')).mode(mode)
}

fn append<W: Write>(
    to: W,
    header: Builder,
    size: u64,
    fill: impl FnOnce(&mut newc::Writer<W>) -> Result<()>,
) -> Result<()> {
    let size = size.try_into().map_err(io::Error::other).context(WRITE)?;
    let mut writer = header.write(to, size);
    fill(&mut writer)?;
    writer.finish().map(drop).context(WRITE)
}

#[cfg(test)]
impl Archive {
    /// The names and contents of its entries, by reading back what it writes.
    pub fn unpack(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).unwrap();
        assert!(bytes.len() as u64 <= self.size());
        let (mut rest, mut entries) = (&bytes[..], BTreeMap::new());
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
