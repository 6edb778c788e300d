//! Finds a shared library where glibc's loader would, as ld.so(8) describes.
//!
//! Asking the loader itself, as `ldd` does, could run an untrusted program's code on the host.
//! The `lddtree` and `elb-dl` crates do not read the loader's cache, or pass `DT_RPATH` on to a
//! library's own dependencies. Nor can they give `$ORIGIN` another value in the guest.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::elf::{self, DynamicInfo};
use crate::error::{Context, Result};
use crate::layout::PathPair;
use crate::ld_cache::{self, LdCache};

/// The directories that loaders search by default: first Debian's, then other distributions'.
const SYSTEM_DIRECTORIES: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];

/// The directories in which an ELF file asks the loader to look for its libraries.
#[derive(Default)]
pub struct SearchPath {
    /// The file's own `DT_RPATH`, and then those of the files that caused it to be loaded.
    rpath: Vec<PathPair>,
    /// The file's own `DT_RUNPATH`. This is not inherited, and `rpath` is ignored if it is present.
    runpath: Option<Vec<PathPair>>,
}

impl SearchPath {
    /// Returns the search path of a dependency of this file. `info` describes the dependency, and
    /// `origin` is its directory.
    pub fn of_dependency(&self, info: &DynamicInfo, origin: &PathPair) -> Self {
        let mut rpath = match (&info.rpath, &info.runpath) {
            (Some(list), None) => expand(list, origin),
            _ => Vec::new(),
        };
        rpath.extend_from_slice(&self.rpath);
        Self {
            rpath,
            runpath: info.runpath.as_ref().map(|list| expand(list, origin)),
        }
    }
}

/// Splits a list of directories, and replaces `$ORIGIN` at the start of each.
fn expand(list: &OsStr, origin: &PathPair) -> Vec<PathPair> {
    let expand_entry = |entry: PathBuf| {
        let rest = entry.strip_prefix("$ORIGIN");
        match rest.or_else(|_| entry.strip_prefix("${ORIGIN}")) {
            Ok(rest) => origin.join(rest),
            Err(_) => PathPair::same(entry),
        }
    };
    env::split_paths(list).map(expand_entry).collect()
}

pub struct LibraryFinder {
    ld_library_path: Vec<PathBuf>,
    cache: LdCache,
    /// The directories of found libraries that the guest's loader would not search by itself. The
    /// guest has no cache, so its `LD_LIBRARY_PATH` must name them.
    pub extra_directories: Vec<PathBuf>,
}

impl LibraryFinder {
    pub fn new() -> Self {
        let list = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
        let directories = list.iter().flat_map(env::split_paths);
        Self {
            ld_library_path: directories.map(|it| Path::new(".").join(it)).collect(),
            cache: ld_cache::read(),
            extra_directories: Vec::new(),
        }
    }

    /// Looks for the library `name` on behalf of a file whose search path is `search`.
    pub fn find(&mut self, name: &OsStr, search: &SearchPath) -> Result<Option<PathPair>> {
        if name.as_bytes().contains(&b'/') {
            let library = PathPair::same(name);
            return Ok(is_library(&library.host)?.then_some(library));
        }
        if search.runpath.is_none()
            && let Some(library) = find_in(&search.rpath, name)?
        {
            return Ok(Some(library));
        }
        for directory in &self.ld_library_path {
            if is_library(&directory.join(name))? {
                return Ok(Some(self.found_in(directory.clone(), name)));
            }
        }
        if let Some(runpath) = &search.runpath
            && let Some(library) = find_in(runpath, name)?
        {
            return Ok(Some(library));
        }
        let cached = self.cache.get(name).map(PathBuf::as_path);
        let system = SYSTEM_DIRECTORIES.iter().map(Path::new);
        for directory in cached.into_iter().chain(system) {
            if is_library(&directory.join(name))? {
                return Ok(Some(self.found_in(directory.to_owned(), name)));
            }
        }
        Ok(None)
    }

    /// Makes sure that the guest's loader searches `directory`, and returns the library's path.
    fn found_in(&mut self, directory: PathBuf, name: &OsStr) -> PathPair {
        let library = PathPair::same(directory.join(name));
        let is_system = SYSTEM_DIRECTORIES
            .map(Path::new)
            .contains(&directory.as_path());
        if !is_system && !self.extra_directories.contains(&directory) {
            self.extra_directories.push(directory);
        }
        library
    }
}

fn find_in(directories: &[PathPair], name: &OsStr) -> Result<Option<PathPair>> {
    for directory in directories {
        let library = directory.join(name);
        if is_library(&library.host)? {
            return Ok(Some(library));
        }
    }
    Ok(None)
}

/// Like the loader, this skips a file that we may not read, and fails if it cannot open any other.
fn is_library(path: &Path) -> Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(false),
        opened => {
            let file = opened.file_context("read the library", path)?;
            Ok(elf::is_x86_64_elf(&file))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rpath_is_inherited_and_runpath_is_not() {
        let origin = PathPair {
            host: "/host".into(),
            guest: "/guest".into(),
        };
        let load = |parent: &SearchPath, rpath: Option<&str>, runpath: Option<&str>| {
            let info = DynamicInfo {
                rpath: rpath.map(Into::into),
                runpath: runpath.map(Into::into),
                ..DynamicInfo::default()
            };
            parent.of_dependency(&info, &origin)
        };
        let program = load(&SearchPath::default(), Some("$ORIGIN/a"), None);
        let library = load(&program, Some("/ignored"), Some("/not-inherited"));
        let search = load(&library, Some("/b:${ORIGIN}/c"), None);

        assert!(search.runpath.is_none());
        let host: Vec<_> = search.rpath.iter().map(|it| &it.host).collect();
        assert_eq!(host, ["/b", "/host/c", "/host/a"].map(Path::new));
        let guest: Vec<_> = search.rpath.iter().map(|it| &it.guest).collect();
        assert_eq!(guest, ["/b", "/guest/c", "/guest/a"].map(Path::new));
    }
}
