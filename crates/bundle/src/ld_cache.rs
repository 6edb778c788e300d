//! Reads glibc's index of installed libraries, which `ldconfig` writes.
//!
//! The `ld-so-cache` crate does this too, but it brings clap and serde_json with it.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const PATH: &str = "/etc/ld.so.cache";
const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
/// An entry's flags for an x86-64 library that uses glibc.
const ELF_X86_64: u32 = 0x303;

/// Maps a library's name to the directory that holds it.
pub type LdCache = HashMap<OsString, PathBuf>;

/// Reads the host's cache. One that is missing or damaged counts as empty.
pub fn read() -> LdCache {
    let bytes = fs::read(PATH).unwrap_or_default();
    parse(&bytes).unwrap_or_default()
}

/// Finds the x86-64 libraries in glibc's `struct cache_file_new`.
pub fn parse(bytes: &[u8]) -> Option<LdCache> {
    // Before glibc 2.32 an older table comes first.
    let start = bytes.windows(MAGIC.len()).position(|it| it == MAGIC)?;
    let cache = &bytes[start..];
    let string = |offset: u32| {
        let string = CStr::from_bytes_until_nul(cache.get(offset as usize..)?).ok()?;
        Some(OsStr::from_bytes(string.to_bytes()))
    };
    let count = u32::from_le_bytes(*cache[MAGIC.len()..].first_chunk()?);
    let (words, _) = cache.get(HEADER_SIZE..)?.as_chunks::<4>();
    let (entries, _) = words.as_chunks::<6>();

    let mut directories = LdCache::new();
    for entry in entries.iter().take(count as usize) {
        // The last two words name processor features that a variant needs. The plain one will do.
        if let [ELF_X86_64, name, path, _, 0, 0] = entry.map(u32::from_le_bytes) {
            let directory = Path::new(string(path)?).parent()?;
            directories
                .entry(string(name)?.into())
                .or_insert_with(|| directory.into());
        }
    }
    Some(directories)
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::elf::is_x86_64_elf;

    #[test]
    fn the_hosts_cache_names_its_c_library_and_any_prefix_of_it_is_harmless() {
        let bytes = fs::read(PATH).unwrap();
        let directory = &parse(&bytes).unwrap()[OsStr::new("libc.so.6")];
        assert!(is_x86_64_elf(
            &File::open(directory.join("libc.so.6")).unwrap()
        ));
        for length in 0..200 {
            assert!(parse(&bytes[..length]).is_none_or(|cache| cache.is_empty()));
        }
    }
}
