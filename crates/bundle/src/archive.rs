//! The guest's initramfs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use tallyvm_protocol::SETUP;

use crate::error::{Context, Error, Result};
use crate::input::Input;
use crate::layout::{AGENT_PATH, MOUNT_POINTS};
use crate::newc::{ENTRY_OVERHEAD, Header, TRAILER};

const STANDARD_DIRECTORIES: [&str; 6] = ["/etc", "/root", "/run", "/tmp", "/var", "/var/tmp"];
const CONSOLE: &str = "/dev/console";

const PAGE_SIZE: u64 = 4096;
const WRITE: &str = "write the guest's initramfs";

/// An initramfs that holds the guest's init (the agent) and files of the host's.
///
/// It keeps only the files' paths and sizes. Their contents are read by [`write`](Self::write).
#[derive(Clone, Debug, Default)]
pub struct Archive {
    /// The key is the file's absolute path in the guest.
    files: BTreeMap<PathBuf, Input>,
    /// The target of each symbolic link.
    pub(crate) symlinks: BTreeMap<PathBuf, PathBuf>,
    /// Directories that must exist even if they are empty.
    pub(crate) directories: BTreeSet<PathBuf>,
    /// The frames that tell the agent how to set the guest up.
    pub(crate) setup: Vec<u8>,
}

impl Archive {
    pub(crate) fn add(&mut self, guest_path: &Path, file: &Input) -> Result<()> {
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

    /// The number of files, links and directories that have been added.
    pub(crate) fn entries(&self) -> usize {
        self.files.len() + self.symlinks.len() + self.directories.len()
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
            .all_directories()
            .into_iter()
            .chain(self.files.keys().map(PathBuf::as_path))
            .chain(self.symlinks.keys().map(PathBuf::as_path))
            .chain([AGENT_PATH, SETUP, CONSOLE, TRAILER].map(Path::new))
            .map(|name| name.as_os_str().len() as u64 + ENTRY_OVERHEAD);
        let distinct = BTreeMap::from_iter(self.files.values().map(|it| (&it.path, it.size)));
        let targets = self.symlinks.values().map(|it| it.as_os_str().len() as u64);
        let agent = tallyvm_agent::EXECUTABLE.len() + self.setup.len();
        headers
            .chain(distinct.into_values())
            .chain(targets)
            .fold(agent as u64, u64::saturating_add)
    }

    /// Returns an upper bound for the bytes of guest memory that the unpacked files take.
    pub fn unpacked_size(&self) -> u64 {
        self.size()
            .saturating_add(PAGE_SIZE * self.entries() as u64)
    }

    /// Writes the archive, uncompressed. This fails if a file's size has changed since packing.
    pub fn write(&self, mut to: impl Write) -> Result<()> {
        for path in self.all_directories() {
            let is_shared = path == "/tmp" || path == "/var/tmp";
            let permissions = if is_shared { 0o1777 } else { 0o755 };
            append(&mut to, path, FileType::Directory, permissions, &[])?;
        }
        let mut console = Header::new(FileType::CharacterDevice.as_raw_mode() | 0o600, 0);
        console.device = (5, 1);
        console.write(Path::new(CONSOLE), &mut to).context(WRITE)?;

        for (path, permissions, bytes) in [
            (AGENT_PATH, 0o755, tallyvm_agent::EXECUTABLE),
            (SETUP, 0o600, &self.setup),
        ] {
            append(
                &mut to,
                Path::new(path),
                FileType::RegularFile,
                permissions,
                bytes,
            )?;
        }
        self.write_files(&mut to)?;
        for (path, target) in &self.symlinks {
            let target = target.as_os_str().as_bytes();
            append(&mut to, path, FileType::Symlink, 0o777, target)?;
        }
        Header::default()
            .write(Path::new(TRAILER), &mut to)
            .context(WRITE)
    }

    /// A file that has several paths in the guest is written once, and its other paths are links.
    fn write_files(&self, to: &mut impl Write) -> Result<()> {
        let mut by_source = BTreeMap::<_, Vec<_>>::new();
        for (path, file) in &self.files {
            by_source.entry(&file.path).or_default().push((path, file));
        }
        for (inode, names) in (1..).zip(by_source.values()) {
            for (index, (path, file)) in names.iter().enumerate() {
                let is_first = index == 0;
                let mut header = Header::new(file.mode, if is_first { file.size } else { 0 });
                header.modified = file.modified.try_into().unwrap_or(0);
                header.shared_inode = (names.len() > 1).then_some(inode);
                header.write(path, to).context(WRITE)?;
                if is_first {
                    file.copy_to(to)?;
                }
                header.pad(to).context(WRITE)?;
            }
        }
        Ok(())
    }

    /// Returns the directories to create. A parent sorts before its children.
    fn all_directories(&self) -> BTreeSet<&Path> {
        let entries = self.files.keys().chain(self.symlinks.keys());
        let parents = entries.filter_map(|path| path.parent());
        let mut all = BTreeSet::new();
        for directory in parents
            .chain(self.directories.iter().map(PathBuf::as_path))
            .chain(MOUNT_POINTS.map(Path::new))
            .chain(STANDARD_DIRECTORIES.map(Path::new))
        {
            for ancestor in directory.ancestors() {
                if ancestor.parent().is_none() || !all.insert(ancestor) {
                    break;
                }
            }
        }
        all
    }
}

fn append(
    to: &mut impl Write,
    path: &Path,
    kind: FileType,
    permissions: u32,
    contents: &[u8],
) -> Result<()> {
    let header = Header::new(kind.as_raw_mode() | permissions, contents.len() as u64);
    header.write(path, to).context(WRITE)?;
    to.write_all(contents).context(WRITE)?;
    header.pad(to).context(WRITE)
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
            let reader = cpio::NewcReader::new(rest).unwrap();
            if reader.entry().is_trailer() {
                return entries;
            }
            let path = Path::new("/").join(reader.entry().name());
            rest = reader.to_writer(entries.entry(path).or_default()).unwrap();
        }
    }
}
