//! A new file that takes a path's place once it is whole.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use tempfile::TempPath;

use super::target::directory_of;
use crate::sys::signals::Deferred;

/// It has no name while it is written, so that nothing is left however the process ends. Where
/// that cannot be done it has a hidden one, and its thread's signals wait until that is gone.
pub struct Replacement {
    file: File,
    path: PathBuf,
    hidden: Option<HiddenName>,
}

struct HiddenName {
    // Fields drop in this order: the name goes before a signal comes.
    path: TempPath,
    _deferred: Deferred,
}

impl Replacement {
    pub fn new(path: &Path, mode: u32) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(mode);
        let directory = directory_of(path);
        let mut unnamed = options.clone();
        if let Ok(file) = unnamed.custom_flags(libc::O_TMPFILE).open(directory)
            && can_link(&file, directory)
        {
            return Ok(Self::unnamed(file, path.into()));
        }
        options.create_new(true);
        let (file, hidden) = HiddenName::make(directory, |name| options.open(name))?;
        Ok(Self {
            file,
            path: path.into(),
            hidden: Some(hidden),
        })
    }

    pub(super) fn unnamed(file: File, path: PathBuf) -> Self {
        Self {
            file,
            path,
            hidden: None,
        }
    }

    /// The file, unless it has a name and so is tied to this thread.
    pub(super) fn into_unnamed(self) -> Option<File> {
        self.hidden.is_none().then_some(self.file)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// It takes the group too, if we are in it.
    pub(super) fn take_owner_of(&self, other: &Metadata) -> io::Result<()> {
        let own = self.file.metadata()?;
        if own.gid() != other.gid() {
            _ = fchown(&self.file, None, Some(other.gid()));
        }
        if own.uid() != other.uid() {
            fchown(&self.file, Some(other.uid()), None)?;
        }
        Ok(())
    }

    /// Puts it in its place, so that even a power cut leaves the old file or all of the new one.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_data()?;
        self.publish()?.sync()
    }

    /// The part of `commit` that makes it appear. It must have been synced.
    pub fn publish(self) -> io::Result<Published> {
        let directory = directory_of(&self.path);
        let published = Published(directory.into());
        let hidden = match self.hidden {
            Some(hidden) => hidden,
            None => match link(&self.file, &self.path) {
                // A link cannot replace a file, and only a name can be renamed.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    HiddenName::make(directory, |name| link(&self.file, name))?.1
                }
                linked => return linked.and(Ok(published)),
            },
        };
        hidden.path.persist(&self.path).map_err(|it| it.error)?;
        Ok(published)
    }
}

/// The directory in which a file has appeared.
#[must_use]
pub struct Published(PathBuf);

impl Published {
    /// Makes the file's name outlast a power cut.
    pub fn sync(self) -> io::Result<()> {
        let Err(error) = File::open(self.0).and_then(|directory| directory.sync_all()) else {
            return Ok(());
        };
        match error.kind() {
            // It may be closed to readers, or on a file system that cannot sync one.
            ErrorKind::PermissionDenied | ErrorKind::InvalidInput => Ok(()),
            _ => Err(error),
        }
    }
}

impl HiddenName {
    fn make<T>(
        directory: &Path,
        create: impl FnMut(&Path) -> io::Result<T>,
    ) -> io::Result<(T, Self)> {
        let deferred = Deferred::new();
        let mut builder = tempfile::Builder::new();
        let made = builder.prefix(".tallyvm-").make_in(directory, create)?;
        let (created, path) = made.into_parts();
        let name = Self {
            path,
            _deferred: deferred,
        };
        Ok((created, name))
    }
}

/// Before Linux 6.10 the first way needs a privilege. The second needs `/proc`.
fn link(file: &File, path: &Path) -> io::Result<()> {
    match rustix::fs::linkat(file, "", CWD, path, AtFlags::EMPTY_PATH) {
        Err(Errno::NOENT) => {}
        result => return Ok(result?),
    }
    let by_proc = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
    rustix::fs::linkat(CWD, by_proc, CWD, path, AtFlags::SYMLINK_FOLLOW)?;
    Ok(())
}

/// Linux looks for the file before it finds that the new name is taken.
fn can_link(file: &File, directory: &Path) -> bool {
    link(file, &directory.join(".")).is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
}
