//! Tells a kernel's format by its content, checks it, and loads it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use linux_loader::bootparam::{LOADED_HIGH, XLF_KERNEL_64, setup_header};
use linux_loader::loader::{self, KernelLoader};
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef};
use tallyvm_bundle::Input;
use vm_memory::{ByteValued, GuestAddress};

use super::layout::{KERNEL_START, RAMDISK_LIMIT};
use crate::error::{Error, Result};
use crate::memory::GuestRam;

const SETUP_HEADER_OFFSET: u64 = 0x1f1;
const SETUP_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
const BOOT_FLAG: u16 = 0xaa55;
/// The first version of the boot protocol that tells whether there is a 64-bit entry point.
const PROTOCOL_2_12: u16 = 0x020c;
const BZIMAGE_ENTRY_64: u64 = 0x200;
/// Linux's `COMMAND_LINE_SIZE`, less the terminator.
const MAX_CMDLINE: usize = 2047;

#[derive(Clone, Debug)]
pub struct Kernel {
    pub file: Input,
    is_bzimage: bool,
    pub entry: u64,
    /// The end of all the memory that the kernel takes for itself, once unpacked.
    pub end: u64,
    pub max_cmdline: usize,
}

impl Kernel {
    pub fn inspect(path: PathBuf) -> Result<Self> {
        let input = Input::check(path, "read the kernel")?;
        let file = input.open()?;
        let mut magic = [0; 4];
        input.explain(file.read_at(&mut magic, 0))?;
        let kernel = if magic == elf::ELFMAG {
            Self::inspect_elf(&input, &file)
        } else {
            Self::inspect_bzimage(&input, &file)
        };
        match kernel {
            Ok(kernel) if kernel.end <= RAMDISK_LIMIT => Ok(kernel),
            Ok(_) => Err(bad(&input, "it wants to be loaded above 2 GiB")),
            Err(problem) => Err(bad(&input, problem)),
        }
    }

    fn inspect_elf(input: &Input, file: &File) -> Result<Self, String> {
        const DAMAGED: &str = "it is truncated or damaged within its ELF headers";
        let data = &ReadCache::new(file);
        let header: &FileHeader64<LE> = data.read_at(0).or(Err(DAMAGED))?;
        if !header.is_class_64() || header.e_machine(LE) != elf::EM_X86_64 {
            return Err("it is an ELF file for another processor".into());
        }
        let segments = header.program_headers(LE, data).or(Err(DAMAGED))?;
        let mut ranges = Vec::new();
        let mut file_size = 0;
        for segment in segments {
            if segment.p_type(LE) == elf::PT_LOAD && segment.p_memsz(LE) > 0 {
                let start = segment.p_paddr(LE);
                let size = segment.p_memsz(LE).max(segment.p_filesz(LE));
                ranges.push(start..start.saturating_add(size));
                let end = segment.p_offset(LE).saturating_add(segment.p_filesz(LE));
                file_size = file_size.max(end);
            }
        }
        check_size(input, file_size)?;

        let entry = header.e_entry(LE);
        if segments.iter().any(|it| it.p_type(LE) == elf::PT_INTERP) {
            return Err("it is an ordinary program".into());
        }
        if ranges.iter().any(|range| range.start < KERNEL_START) {
            return Err("it wants to be loaded below 1 MiB".into());
        }
        if !ranges.iter().any(|range| range.contains(&entry)) {
            return Err("its entry point is not a physical address in its own code".into());
        }
        Ok(Self {
            file: input.clone(),
            is_bzimage: false,
            entry,
            end: ranges.iter().map(|range| range.end).max().unwrap_or(0),
            max_cmdline: MAX_CMDLINE,
        })
    }

    fn inspect_bzimage(input: &Input, file: &File) -> Result<Self, String> {
        let mut header = setup_header::default();
        let read = file.read_exact_at(header.as_mut_slice(), SETUP_HEADER_OFFSET);
        if read.is_err() || header.header != SETUP_MAGIC {
            return Err(
                "it is neither an ELF file nor a bzImage (if it is compressed, unpack it)".into(),
            );
        }
        if header.version < PROTOCOL_2_12
            || header.xloadflags & XLF_KERNEL_64 == 0
            || header.loadflags & LOADED_HIGH == 0
        {
            return Err("it is a bzImage without a 64-bit entry point".into());
        }
        check_size(input, setup_size(&header) + u64::from(header.syssize) * 16)?;

        // It unpacks itself at its preferred address, or at the next aligned one if that is later.
        let alignment = u64::from(header.kernel_alignment).max(1);
        let unpacked_at = KERNEL_START
            .next_multiple_of(alignment)
            .max(header.pref_address);
        Ok(Self {
            file: input.clone(),
            is_bzimage: true,
            entry: KERNEL_START + BZIMAGE_ENTRY_64,
            end: unpacked_at
                .saturating_add(header.init_size.into())
                .max(KERNEL_START + input.size),
            max_cmdline: MAX_CMDLINE.min(header.cmdline_size as usize),
        })
    }

    /// The compressed ELF file within a bzImage, if its header tells where that is.
    #[cfg(feature = "kernel-cache")]
    pub fn payload(&self) -> Result<Option<Vec<u8>>> {
        if !self.is_bzimage {
            return Ok(None);
        }
        let file = self.file.open()?;
        let mut header = setup_header::default();
        let read = file.read_exact_at(header.as_mut_slice(), SETUP_HEADER_OFFSET);
        self.file.explain(read)?;
        let start = setup_size(&header) + u64::from(header.payload_offset);
        if start + u64::from(header.payload_length) > self.file.size {
            return Ok(None);
        }
        let mut payload = vec![0; header.payload_length as usize];
        self.file.explain(file.read_exact_at(&mut payload, start))?;
        Ok(Some(payload))
    }

    /// Loads the kernel, and returns the header for its boot parameters.
    pub fn load(&self, memory: &GuestRam) -> Result<setup_header> {
        let mut file = self.file.open()?;
        let loaded = if self.is_bzimage {
            loader::BzImage::load(memory, Some(GuestAddress(KERNEL_START)), &mut file, None)
        } else {
            // With an offset, even of zero, the loader leaves alone the notes, which we do not use.
            loader::Elf::load(memory, Some(GuestAddress(0)), &mut file, None)
        };
        let loaded = self.file.explain(loaded.map_err(io::Error::other))?;
        Ok(loaded.setup_header.unwrap_or(setup_header {
            boot_flag: BOOT_FLAG,
            header: SETUP_MAGIC,
            version: PROTOCOL_2_12,
            ..Default::default()
        }))
    }
}

fn setup_size(header: &setup_header) -> u64 {
    (u64::from(header.setup_sects) + 1) * 512
}

fn check_size(input: &Input, expected: u64) -> Result<(), String> {
    if input.size < expected {
        return Err(format!(
            "it is truncated, at {} bytes of at least {expected}",
            input.size
        ));
    }
    Ok(())
}

fn bad(input: &Input, problem: impl Into<String>) -> Error {
    Error::Kernel {
        path: input.path.clone(),
        problem: problem.into(),
    }
}
