//! Where things are in the guest's address spaces.

use std::ops::Range;

use crate::config::MAX_VIRTIO_DEVICES;
use crate::sys::{GIB, MIB};

// Low memory, which the guest may reuse once it has read what is there.
pub const GDT: u64 = 0x500;
pub const BOOT_PARAMS: u64 = 0x7000;
/// One PML4, one PDPT and four page directories.
pub const PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: u64 = 0x2_0000;
pub const STACK_TOP: u64 = 0x8_0000;
pub const LOW_MEMORY_END: u64 = 0xa_0000;

// In the BIOS area, a page each, and clear of where Linux looks for a ROM's signature.
/// Sixteen bytes that are new for each clone of a snapshot.
pub const GENERATION_ID: u64 = 0xd_0010;
/// A memory file has its own marks here, in place of the guest's pages.
pub const SNAPSHOT_MARKS: Range<u64> = 0xd_1000..0xe_0000;

/// In the BIOS area, where a kernel that ignores the boot parameters' pointer searches.
pub const ACPI_TABLES: u64 = 0xe_0000;
/// The first address of the BIOS area that a kernel searches for it.
pub const MP_TABLE: u32 = 0xf_0000;
pub const KERNEL_START: u64 = MIB;
/// Every 64-bit Linux accepts an initrd below this address.
pub const RAMDISK_LIMIT: u64 = 2 * GIB;

// Devices live in a hole below 4 GiB. Memory that does not fit under it continues above it.
pub const HOLE_START: u64 = 3 * GIB;
pub const HOLE_END: u64 = 4 * GIB;
/// Where Firecracker's guests say that they have booted.
pub const BOOT_SIGNAL: u64 = 0xc000_0000;
pub const VIRTIO_START: u32 = 0xd000_0000;
pub const VIRTIO_SIZE: u32 = 0x1000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
pub const KVM_TSS: usize = 0xfffb_d000;

pub const KEYBOARD_DATA_PORT: u16 = 0x60;
pub const KEYBOARD_COMMAND_PORT: u16 = 0x64;
pub const NMI_STATUS_PORT: u16 = 0x61;
pub const RTC_INDEX_PORT: u16 = 0x70;
pub const RTC_DATA_PORT: u16 = 0x71;
/// The register of the real-time clock that holds the century.
pub const RTC_CENTURY: u8 = 0x32;
pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_PORTS: u8 = 8;
/// With or without a keyboard, so that Linux's `reboot=k` works too.
pub const RESET_PORT: u16 = KEYBOARD_COMMAND_PORT;
pub const RESET_COMMAND: u8 = 0xfe;
/// ACPI's sleep control and status register.
pub const SLEEP_PORT: u16 = 0x600;
pub const SLEEP_TYPE_OFF: u8 = 5;
// What a PC has in its place.
pub const PM1_STATUS_PORT: u16 = 0x604;
pub const PM1_ENABLE_PORT: u16 = 0x606;
pub const PM1_CONTROL_PORT: u16 = 0x608;

pub const IO_APIC_PINS: u8 = 24;
pub const KEYBOARD_IRQ: u32 = 1;
pub const GENERATION_IRQ: u32 = 3;
pub const SERIAL_IRQ: u32 = 4;
pub const FIRST_VIRTIO_IRQ: u32 = 5;
const _: () = assert!(FIRST_VIRTIO_IRQ as usize + MAX_VIRTIO_DEVICES <= IO_APIC_PINS as usize);
/// What the PICs have to spare, which further devices share. Linux keeps 8 for the real-time clock.
pub const PC_VIRTIO_IRQS: [u32; 9] = [5, 6, 7, 9, 10, 11, 12, 13, 14];
/// ACPI's own interrupt on a PC. It is never raised, but Linux insists on having it to itself.
pub const SCI_IRQ: u16 = 15;

/// The addresses of a memory of `size` bytes.
pub fn ram_ranges(size: u64) -> impl Iterator<Item = Range<u64>> {
    let below = size.min(HOLE_START);
    let ranges = [0..below, HOLE_END..HOLE_END + (size - below)];
    ranges.into_iter().filter(|range| !range.is_empty())
}
