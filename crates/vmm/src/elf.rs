//! Reads the few parts of an x86-64 ELF file that say how to load it. Files may be hostile.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr};
use vm_memory::ByteValued;

pub const MAGIC: &[u8] = b"\x7fELF";

const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_RPATH: u64 = 15;
const DT_RUNPATH: u64 = 29;
const MAX_DYNAMIC_ENTRIES: usize = 4096;
const MAX_STRING: usize = 16 << 10;

pub struct Elf<'a> {
    file: &'a File,
    pub entry: u64,
    segments: Vec<Elf64_Phdr>,
}

/// What the dynamic loader needs for a file.
#[derive(Default)]
pub struct Needs {
    pub interpreter: Option<OsString>,
    pub libraries: Vec<OsString>,
    pub rpath: Option<OsString>,
    pub runpath: Option<OsString>,
}

impl<'a> Elf<'a> {
    /// Gives `None` for a file of another kind, or for another processor.
    pub fn read(file: &'a File) -> io::Result<Option<Self>> {
        if read_up_to(file, 0, MAGIC.len())? != MAGIC {
            return Ok(None);
        }
        let header: Elf64_Ehdr = read_object(file, 0)?;
        if header.e_ident[libc::EI_CLASS] != libc::ELFCLASS64 || header.e_machine != libc::EM_X86_64
        {
            return Ok(None);
        }
        let segments = (0..u64::from(header.e_phnum))
            .map(|index| index * size_of::<Elf64_Phdr>() as u64)
            .map(|offset| read_object(file, header.e_phoff.saturating_add(offset)))
            .collect::<io::Result<_>>()?;
        Ok(Some(Self {
            file,
            entry: header.e_entry,
            segments,
        }))
    }

    pub fn segments(&self, kind: u32) -> impl Iterator<Item = &Elf64_Phdr> {
        self.segments.iter().filter(move |s| s.p_type == kind)
    }

    pub fn needs(&self) -> io::Result<Needs> {
        let mut needs = Needs::default();
        if let Some(segment) = self.segments(libc::PT_INTERP).next() {
            needs.interpreter = Some(self.string(segment.p_offset)?);
        }
        let entries = self.dynamic_entries()?;
        let strings = entries
            .iter()
            .find(|(tag, _)| *tag == DT_STRTAB)
            .and_then(|&(_, address)| self.file_offset(address));
        for (tag, value) in entries {
            let string = || {
                let strings = strings.ok_or(io::ErrorKind::InvalidData)?;
                self.string(strings.saturating_add(value))
            };
            match tag {
                DT_NEEDED => needs.libraries.push(string()?),
                DT_RPATH => needs.rpath = Some(string()?),
                DT_RUNPATH => needs.runpath = Some(string()?),
                _ => {}
            }
        }
        Ok(needs)
    }

    fn dynamic_entries(&self) -> io::Result<Vec<(u64, u64)>> {
        let Some(segment) = self.segments(libc::PT_DYNAMIC).next() else {
            return Ok(Vec::new());
        };
        let size = usize::try_from(segment.p_filesz).unwrap_or(usize::MAX);
        let table = read_up_to(
            self.file,
            segment.p_offset,
            size.min(MAX_DYNAMIC_ENTRIES * 16),
        )?;
        let (entries, _) = table.as_chunks::<8>().0.as_chunks::<2>();
        Ok(entries
            .iter()
            .map(|entry| entry.map(u64::from_le_bytes).into())
            .take_while(|&(tag, _)| tag != DT_NULL)
            .collect())
    }

    fn file_offset(&self, address: u64) -> Option<u64> {
        self.segments(libc::PT_LOAD).find_map(|segment| {
            let within = address.checked_sub(segment.p_vaddr)?;
            (within < segment.p_filesz).then(|| segment.p_offset.saturating_add(within))
        })
    }

    fn string(&self, offset: u64) -> io::Result<OsString> {
        let bytes = read_up_to(self.file, offset, MAX_STRING)?;
        let string = CStr::from_bytes_until_nul(&bytes).map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(OsStr::from_bytes(string.to_bytes()).into())
    }
}

pub fn read_object<T: ByteValued + Default>(file: &File, offset: u64) -> io::Result<T> {
    let mut object = T::default();
    file.read_exact_at(object.as_mut_slice(), offset)?;
    Ok(object)
}

pub fn read_up_to(file: &File, offset: u64, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; limit];
    let length = file.read_at(&mut bytes, offset)?;
    bytes.truncate(length);
    Ok(bytes)
}
