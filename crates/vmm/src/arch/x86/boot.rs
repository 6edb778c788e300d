//! Fills the guest's memory as Linux's 64-bit boot protocol asks.

use std::io::{self, Write};

use linux_loader::bootparam::{boot_e820_entry, boot_params};
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::layout::{self, KERNEL_START, LOW_MEMORY_END};
use super::{Kernel, MmioSlot, Processor, acpi, cmdline, mp_table, registers};
use crate::config::Machine;
use crate::error::{Context, Result};
use crate::memory::GuestRam;
use crate::sys::{PAGE, random};

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const UNREGISTERED_LOADER: u8 = 0xff;

/// What a machine boots.
pub struct BootImage<'a> {
    pub kernel: &'a Kernel,
    pub cmdline: &'a str,
    pub ramdisk_size: u64,
    /// It writes no more than that size.
    pub write_ramdisk: &'a dyn Fn(&mut dyn Write) -> Result<()>,
}

pub fn load(
    memory: &GuestRam,
    image: &BootImage<'_>,
    machine: &Machine,
    processor: &Processor,
    virtio: &[MmioSlot],
) -> Result<()> {
    let cmdline = cmdline::with_tsc_rate(image.cmdline, processor.tsc_khz());
    let mut params = boot_params {
        hdr: image.kernel.load(memory)?,
        acpi_rsdp_addr: layout::ACPI_TABLES,
        ..Default::default()
    };
    params.hdr.type_of_loader = UNREGISTERED_LOADER;
    params.hdr.cmd_line_ptr = low_address(layout::CMDLINE)?;
    (params.hdr.ramdisk_image, params.hdr.ramdisk_size) = load_ramdisk(memory, image, machine)?;
    for (index, entry) in memory_map(machine.memory()).enumerate() {
        params.e820_table[index] = entry;
        params.e820_entries += 1;
    }

    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let contents: [(u64, Vec<u8>); _] = [
        (layout::GDT, words(&registers::GDT)),
        (layout::PAGE_TABLES, words(&registers::page_tables())),
        (layout::BOOT_PARAMS, params.as_slice().into()),
        // The memory is fresh, so a terminator follows.
        (layout::CMDLINE, cmdline.into()),
        (layout::GENERATION_ID, random::bytes::<16>()?.into()),
        (layout::ACPI_TABLES, acpi::tables(machine, virtio)),
        (
            layout::MP_TABLE.into(),
            mp_table::table(machine.cpu_count()),
        ),
    ];
    for (address, bytes) in contents {
        Cursor { memory, address }
            .write_all(&bytes)
            .context("write the guest's boot data")?;
    }
    Ok(())
}

fn memory_map(size: u64) -> impl Iterator<Item = boot_e820_entry> {
    let entry = |addr, end, r#type| boot_e820_entry {
        addr,
        size: end - addr,
        r#type,
    };
    let above_bios = layout::ram_ranges(size)
        .map(move |range| entry(range.start.max(KERNEL_START), range.end, E820_RAM));
    [
        entry(0, LOW_MEMORY_END, E820_RAM),
        entry(LOW_MEMORY_END, KERNEL_START, E820_RESERVED),
    ]
    .into_iter()
    .chain(above_bios)
}

/// Loads the ramdisk as far from the kernel as it can go. Returns its address and size.
fn load_ramdisk(memory: &GuestRam, image: &BootImage<'_>, machine: &Machine) -> Result<(u32, u32)> {
    let size = image.ramdisk_size;
    if size == 0 {
        return Ok((0, 0));
    }
    let address = (machine.memory().min(layout::RAMDISK_LIMIT) - size) / PAGE * PAGE;
    (image.write_ramdisk)(&mut Cursor { memory, address })?;
    Ok((low_address(address)?, low_address(size)?))
}

fn low_address(value: u64) -> Result<u32> {
    u32::try_from(value)
        .map_err(io::Error::other)
        .context("place boot data below 4 GiB")
}

struct Cursor<'a> {
    memory: &'a GuestRam,
    address: u64,
}

impl Write for Cursor<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.memory
            .write_slice(bytes, GuestAddress(self.address))
            .map_err(io::Error::other)?;
        self.address += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
