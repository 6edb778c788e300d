//! The files and symbolic links that the guest will have.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::archive::Archive;
use crate::error::Result;
use crate::input::Input;
use crate::layout::{self, MODULE_DIRECTORY, PathPair};

pub const STANDARD_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// A file is stored at its canonical path, and its other names are symbolic links to that.
pub struct FileTree {
    pub archive: Archive,
    /// The target of each link. The links are not in the archive: the agent makes them, so that
    /// they suit whatever layout the user's own initrd has.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The guest's working directory.
    pub working_directory: PathBuf,
}

impl FileTree {
    pub fn new(host_working_directory: &Path) -> Self {
        let links = STANDARD_LINKS.map(|(name, target)| (name.into(), target.into()));
        Self {
            archive: Archive::default(),
            links: links.into(),
            working_directory: layout::guest_path(host_working_directory),
        }
    }

    /// Adds the host's file, and lets the guest reach it as `path.guest`.
    ///
    /// Returns the file, and the path at which it is stored in the guest.
    pub fn add_file(&mut self, path: &PathPair) -> Result<(Input, PathBuf)> {
        let file = canonical_file(&path.host)?;
        let stored = layout::guest_path(&file.path);
        self.archive.add(&stored, &file)?;
        let name = self.working_directory.join(&path.guest);
        if name != stored {
            self.links.insert(name, stored.clone());
        }
        Ok((file, stored))
    }

    /// Adds a kernel module, and returns its path in the guest.
    pub fn add_module(&mut self, path: &Path) -> Result<PathBuf> {
        let name = path.file_name().unwrap_or_default();
        let stored = Path::new(MODULE_DIRECTORY).join(name);
        self.archive.add(&stored, &canonical_file(path)?)?;
        Ok(stored)
    }

    /// Returns the path at which the file is stored that the guest reaches as `path`.
    pub fn stored_path(&self, path: &Path) -> PathBuf {
        let name = self.working_directory.join(path);
        self.links.get(&name).cloned().unwrap_or(name)
    }
}

/// Checks that the file can be copied, and resolves the symbolic links in its path.
pub fn canonical_file(path: &Path) -> Result<Input> {
    let mut file = Input::check(path, "copy in")?;
    file.path = file.explain(fs::canonicalize(path))?;
    Ok(file)
}
