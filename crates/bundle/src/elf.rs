//! Reads the parts of an x86-64 ELF file that say what to load with it.
//!
//! `object` decodes the structures, but we choose how much to read. Its own readers allocate as
//! much as a hostile file's headers ask for, and its `ReadCache` refuses a string of over 4 KiB,
//! which a real `DT_RUNPATH` can be.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Pod, pod};

const MAX_DYNAMIC_ENTRIES: usize = 4096;
const MAX_STRING_SIZE: usize = 16 << 10;

/// What an ELF file asks of the dynamic loader.
#[derive(Default)]
pub struct DynamicInfo {
    /// The path of the loader itself (`PT_INTERP`).
    pub interpreter: Option<OsString>,
    /// The names of the shared libraries to load (`DT_NEEDED`).
    pub needed: Vec<OsString>,
    pub rpath: Option<OsString>,
    pub runpath: Option<OsString>,
}

impl DynamicInfo {
    /// Reads it from a file. A file that is damaged, or is not ELF, asks for nothing: if it is
    /// run, the guest's kernel or loader says what is wrong.
    pub fn read(file: &File) -> Self {
        let info = Elf::read(file).and_then(|elf| elf.dynamic_info());
        info.unwrap_or_default()
    }
}

/// Says whether the file is ELF for x86-64, with all of its program headers.
pub fn is_x86_64_elf(file: &File) -> bool {
    Elf::read(file).is_some()
}

struct Elf<'a> {
    file: &'a File,
    segments: Vec<ProgramHeader64<LE>>,
}

impl<'a> Elf<'a> {
    fn read(file: &'a File) -> Option<Self> {
        let header: FileHeader64<LE> = read_array(file, 0, 1)?.pop()?;
        // `FileHeader::parse` also checks fields that Linux ignores when it runs a program.
        if header.e_ident().magic != elf::ELFMAG
            || !header.is_class_64()
            || header.e_machine(LE) != elf::EM_X86_64
        {
            return None;
        }
        let count = usize::from(header.e_phnum(LE));
        let segments = read_array(file, header.e_phoff(LE), count)?;
        (segments.len() == count).then_some(Self { file, segments })
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.segments.iter().filter(move |it| it.p_type(LE) == kind)
    }

    fn dynamic_info(&self) -> Option<DynamicInfo> {
        let mut info = DynamicInfo::default();
        if let Some(segment) = self.segments(elf::PT_INTERP).next() {
            info.interpreter = Some(self.string(segment.p_offset(LE))?);
        }
        let entries = self.dynamic_entries()?;
        let string_table = entries
            .iter()
            .find(|entry| entry.tag32(LE) == Some(elf::DT_STRTAB))
            .and_then(|entry| self.file_offset(entry.d_val(LE)));
        for entry in entries {
            let string = || self.string(string_table?.saturating_add(entry.d_val(LE)));
            match entry.tag32(LE) {
                Some(elf::DT_NEEDED) => info.needed.push(string()?),
                Some(elf::DT_RPATH) => info.rpath = Some(string()?),
                Some(elf::DT_RUNPATH) => info.runpath = Some(string()?),
                _ => {}
            }
        }
        Some(info)
    }

    fn dynamic_entries(&self) -> Option<Vec<Dyn64<LE>>> {
        let Some(segment) = self.segments(elf::PT_DYNAMIC).next() else {
            return Some(Vec::new());
        };
        let size = usize::try_from(segment.p_filesz(LE)).unwrap_or(usize::MAX);
        let count = MAX_DYNAMIC_ENTRIES.min(size / size_of::<Dyn64<LE>>());
        let table: Vec<Dyn64<LE>> = read_array(self.file, segment.p_offset(LE), count)?;
        let entries = table
            .into_iter()
            .take_while(|entry| entry.tag32(LE) != Some(elf::DT_NULL));
        Some(entries.collect())
    }

    /// Returns the offset in the file of the byte that is loaded at `address`.
    fn file_offset(&self, address: u64) -> Option<u64> {
        self.segments(elf::PT_LOAD).find_map(|segment| {
            let (start, size) = segment.file_range(LE);
            let within = address.checked_sub(segment.p_vaddr(LE))?;
            (within < size).then(|| start.saturating_add(within))
        })
    }

    fn string(&self, offset: u64) -> Option<OsString> {
        let bytes = read_bytes(self.file, offset, MAX_STRING_SIZE)?;
        let string = CStr::from_bytes_until_nul(&bytes).ok()?;
        Some(OsStr::from_bytes(string.to_bytes()).into())
    }
}

/// Reads `count` structures, or fewer if the file ends first.
fn read_array<T: Pod>(file: &File, offset: u64, count: usize) -> Option<Vec<T>> {
    if count == 0 {
        return Some(Vec::new());
    }
    let bytes = read_bytes(file, offset, count * size_of::<T>())?;
    let (array, _) = pod::slice_from_bytes(&bytes, bytes.len() / size_of::<T>()).ok()?;
    Some(array.to_vec())
}

/// Reads `size` bytes, or fewer if the file ends first.
fn read_bytes(file: &File, offset: u64, size: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; size];
    let length = file.read_at(&mut bytes, offset).ok()?;
    bytes.truncate(length);
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a file that has only a `DT_RUNPATH`, and whose segments claim to have no end.
    fn read_runpath(runpath: &str) -> Option<OsString> {
        const DYNAMIC: u64 = 64 + 2 * 56;
        const STRINGS: u64 = DYNAMIC + 3 * 16;
        let header = [0x0001_0102_464c_457f, 0, 0x003e_0003, 0, 64, 0, 0, 2];
        let load = [elf::PT_LOAD.into(), 0, 0, 0, u64::MAX, 0, 0];
        let dynamic = [elf::PT_DYNAMIC.into(), DYNAMIC, 0, 0, u64::MAX, 0, 0];
        let entries = [
            elf::DT_STRTAB.into(),
            STRINGS,
            elf::DT_RUNPATH.into(),
            0,
            0,
            0,
        ];
        let words = [&header[..], &load, &dynamic, &entries].concat();
        let mut bytes: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        bytes.extend(runpath.bytes());
        bytes.push(0);

        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&bytes, 0).unwrap();
        DynamicInfo::read(&file).runpath
    }

    #[test]
    fn a_long_runpath_is_read_up_to_the_limit() {
        let longest = "a".repeat(MAX_STRING_SIZE - 1);
        assert_eq!(read_runpath(&longest).unwrap(), longest.as_str());
        assert_eq!(read_runpath(&format!("{longest}a")), None);
    }
}
