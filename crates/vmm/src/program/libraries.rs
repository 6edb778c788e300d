//! Finds shared libraries where glibc's loader would, as ld.so(8) describes.
//!
//! Asking the loader itself, as `ldd` does, could run an untrusted program's code on the host.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::elf::{Elf, Needs};
use crate::error::{Context, Result};

const CACHE: &str = "/etc/ld.so.cache";
/// Those of Debian's loader, then those of the others.
const SYSTEM_DIRECTORIES: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];

/// One file or directory, by the names that the host and the guest use to reach it.
#[derive(Clone, Debug)]
pub struct Place {
    pub host: PathBuf,
    pub guest: PathBuf,
}

impl Place {
    pub fn same(path: impl Into<PathBuf>) -> Self {
        let host = path.into();
        Self {
            guest: host.clone(),
            host,
        }
    }

    fn join(&self, name: impl AsRef<Path>) -> Self {
        Self {
            host: self.host.join(&name),
            guest: self.guest.join(&name),
        }
    }
}

/// The directories that an ELF file itself names.
#[derive(Clone, Default)]
pub struct SearchPath {
    /// Its `DT_RPATH`, then those of the files that led to it.
    rpath: Vec<Place>,
    runpath: Option<Vec<Place>>,
}

impl SearchPath {
    /// For a file in the directory `origin`, which a file with this search path needs.
    pub fn of_dependency(&self, needs: &Needs, origin: &Place) -> Self {
        let expand = |list: &OsString| -> Vec<_> {
            env::split_paths(list)
                .map(|entry| {
                    let rest = entry.strip_prefix("$ORIGIN");
                    match rest.or_else(|_| entry.strip_prefix("${ORIGIN}")) {
                        Ok(rest) => origin.join(rest),
                        Err(_) => Place::same(entry),
                    }
                })
                .collect()
        };
        let own = needs.rpath.iter().filter(|_| needs.runpath.is_none());
        Self {
            rpath: own.flat_map(expand).chain(self.rpath.clone()).collect(),
            runpath: needs.runpath.as_ref().map(expand),
        }
    }
}

pub struct Finder {
    environment: Vec<Place>,
    cache: HashMap<OsString, Place>,
    /// The guest has no cache, so its `LD_LIBRARY_PATH` must name these.
    pub unusual_directories: Vec<PathBuf>,
}

impl Finder {
    pub fn new() -> Self {
        let list = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
        Self {
            environment: (list.iter().flat_map(env::split_paths))
                .map(|directory| Place::same(Path::new(".").join(directory)))
                .collect(),
            cache: parse_cache(&fs::read(CACHE).unwrap_or_default()).unwrap_or_default(),
            unusual_directories: Vec::new(),
        }
    }

    pub fn find(&mut self, name: &OsStr, own: &SearchPath) -> Result<Option<Place>> {
        if name.as_bytes().contains(&b'/') {
            let place = Place::same(name);
            return Ok(is_library(&place)?.then_some(place));
        }
        let system = SYSTEM_DIRECTORIES.map(Place::same);
        let rpath = own.rpath.iter().filter(|_| own.runpath.is_none());
        let directories = (rpath.map(|place| (place, true)))
            .chain(self.environment.iter().map(|place| (place, false)))
            .chain(own.runpath.iter().flatten().map(|place| (place, true)))
            .chain((self.cache.get(name).into_iter().chain(&system)).map(|place| (place, false)));
        for (directory, is_own) in directories {
            if !is_library(&directory.join(name))? {
                continue;
            }
            let path = &directory.guest;
            let is_usual = is_own || system.iter().any(|place| place.guest == *path);
            if !is_usual && !self.unusual_directories.contains(path) {
                self.unusual_directories.push(path.clone());
            }
            return Ok(Some(directory.join(name)));
        }
        Ok(None)
    }
}

/// As for the loader, a file that we may not read is passed over, but any other failure is one.
fn is_library(place: &Place) -> Result<bool> {
    if !place.host.is_file() {
        return Ok(false);
    }
    match File::open(&place.host) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(false),
        opened => {
            let file = opened.file_context("read the library", &place.host)?;
            Ok(matches!(Elf::read(&file), Ok(Some(_))))
        }
    }
}

/// The directory of each x86-64 library, from glibc's `struct cache_file_new`.
pub fn parse_cache(bytes: &[u8]) -> Option<HashMap<OsString, Place>> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    const HEADER_SIZE: usize = 48;
    const ELF_X86_64: u32 = 0x303;

    // Before glibc 2.32 an older table comes first.
    let cache = &bytes[bytes.windows(MAGIC.len()).position(|at| at == MAGIC)?..];
    let string = |offset: u32| {
        let string = CStr::from_bytes_until_nul(cache.get(offset as usize..)?).ok()?;
        Some(OsStr::from_bytes(string.to_bytes()))
    };
    let count = u32::from_le_bytes(*cache[MAGIC.len()..].first_chunk()?);
    let (entries, _) = cache
        .get(HEADER_SIZE..)?
        .as_chunks::<4>()
        .0
        .as_chunks::<6>();

    let mut directories = HashMap::new();
    for entry in entries.iter().take(count as usize) {
        // The last two words name processor features that a variant needs. The plain one will do.
        if let [ELF_X86_64, name, path, _, 0, 0] = entry.map(u32::from_le_bytes) {
            let directory = Place::same(Path::new(string(path)?).parent()?);
            directories.entry(string(name)?.into()).or_insert(directory);
        }
    }
    Some(directories)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_cache_names_its_c_library_and_any_prefix_of_it_is_harmless() {
        let bytes = fs::read(CACHE).unwrap();
        let directory = &parse_cache(&bytes).unwrap()[OsStr::new("libc.so.6")];
        assert!(is_library(&directory.join("libc.so.6")).unwrap());
        for length in 0..200 {
            assert!(parse_cache(&bytes[..length]).is_none_or(|cache| cache.is_empty()));
        }
    }
}
