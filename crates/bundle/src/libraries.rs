//! Adds the shared libraries that an ELF file needs, directly or through other libraries.

use std::collections::{HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::elf::DynamicInfo;
use crate::error::Result;
use crate::layout::PathPair;
use crate::library_search::{LibraryFinder, SearchPath};
use crate::tree::FileTree;

/// glibc loads these at run time: to unwind a thread that exits, and before 2.34 to look names up.
const LOADED_BY_GLIBC: [&str; 3] = ["libgcc_s.so.1", "libnss_files.so.2", "libnss_dns.so.2"];

pub struct Libraries {
    finder: LibraryFinder,
    /// The guest's directories that hold libraries, in the order in which they were found.
    pub directories: Vec<PathBuf>,
}

impl Libraries {
    pub fn new() -> Self {
        Self {
            finder: LibraryFinder::new(),
            directories: Vec::new(),
        }
    }

    /// Returns the directories that the guest's `LD_LIBRARY_PATH` must name.
    pub fn extra_directories(&self) -> &[PathBuf] {
        &self.finder.extra_directories
    }

    /// Adds to `tree` the libraries of the file that `info` describes, which is in `origin`.
    ///
    /// If the host lacks some, the rest are still added, and the last missing name is returned.
    pub fn add_needed(
        &mut self,
        tree: &mut FileTree,
        info: DynamicInfo,
        origin: &PathPair,
    ) -> Result<Option<OsString>> {
        let mut missing = None;
        let mut seen = HashSet::new();
        if info.interpreter.as_deref().is_some_and(is_musl_loader) {
            // That loader is its own C library.
            seen.insert("libc.so".into());
        }

        // The loader goes breadth first and loads each name once, which decides the copy it finds.
        let search = SearchPath::default().of_dependency(&info, origin);
        let mut queue = VecDeque::from([(info.needed, search)]);
        while let Some((names, search)) = queue.pop_front() {
            for name in names {
                if !seen.insert(name.clone()) {
                    continue;
                }
                match self.finder.find(&name, &search)? {
                    Some(path) => queue.push_back(self.add_library(tree, &name, &path, &search)?),
                    None => missing = Some(name),
                }
            }
        }
        Ok(missing)
    }

    /// Adds one library. Returns the names that it needs in turn, and where to look for them.
    fn add_library(
        &mut self,
        tree: &mut FileTree,
        name: &OsStr,
        path: &PathPair,
        parent_search: &SearchPath,
    ) -> Result<(Vec<OsString>, SearchPath)> {
        let (file, _) = tree.add_file(path)?;
        let info = DynamicInfo::read(&file.open()?);
        let origin = path.directory();
        let search = parent_search.of_dependency(&info, &origin);
        if !self.directories.contains(&origin.guest) {
            self.directories.push(origin.guest);
        }
        let mut needed = info.needed;
        if name == "libc.so.6" {
            // These are optional: if the host lacks one, the program does without it there too.
            for optional in LOADED_BY_GLIBC.map(OsString::from) {
                if self.finder.find(&optional, &search)?.is_some() {
                    needed.push(optional);
                }
            }
        }
        Ok((needed, search))
    }
}

fn is_musl_loader(path: &OsStr) -> bool {
    let name = Path::new(path).file_name().unwrap_or_default();
    name.as_bytes().starts_with(b"ld-musl")
}
