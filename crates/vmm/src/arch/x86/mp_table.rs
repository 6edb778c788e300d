//! The table of Intel's MultiProcessor Specification 1.4, for kernels without ACPI.
//!
//! The others search for it too, and finding none costs them millions of instructions.

use super::layout;

const REVISION: u8 = 4;
const POINTER_SIZE: u32 = 16;
const HEADER_SIZE: usize = 44;

// The kinds of entries.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

// The kinds of interrupts.
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const FROM_PIC: u8 = 3;

const ENABLED: u8 = 1 << 0;
const BOOTSTRAP: u8 = 1 << 1;
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x11;
const ALL_APICS: u8 = 0xff;

/// The floating pointer and then the table, to be placed at [`layout::MP_TABLE`].
pub fn table(cpus: u8) -> Vec<u8> {
    let mut pointer = b"_MP_".to_vec();
    pointer.extend((layout::MP_TABLE + POINTER_SIZE).to_le_bytes());
    pointer.extend([1, REVISION, 0, 0, 0, 0, 0, 0]);
    pointer[10] = checksum(&pointer);

    let entries = entries(cpus);
    let count = entries.len();
    let entries = entries.concat();
    let mut table = b"PCMP".to_vec();
    table.extend(&(HEADER_SIZE + entries.len()).to_le_bytes()[..2]);
    table.extend([REVISION, 0]);
    table.extend(b"TALLY   TALLYVM     ");
    // No table of the maker's own.
    table.extend([0; 6]);
    table.extend(&count.to_le_bytes()[..2]);
    table.extend(layout::LOCAL_APIC.to_le_bytes());
    table.resize(HEADER_SIZE, 0);
    table.extend(entries);
    table[7] = checksum(&table);

    [pointer, table].concat()
}

fn entries(cpus: u8) -> Vec<Vec<u8>> {
    let processor = |id| {
        let flags = if id == 0 {
            ENABLED | BOOTSTRAP
        } else {
            ENABLED
        };
        [&[PROCESSOR, id, LOCAL_APIC_VERSION, flags][..], &[0; 16]].concat()
    };
    // From bus 0, with that bus's polarity and trigger mode.
    let interrupt = |entry, kind, irq, apic, pin| vec![entry, kind, 0, 0, 0, irq, apic, pin];
    let io_apic = [IO_APIC, cpus, IO_APIC_VERSION, ENABLED];

    let mut entries = Vec::from_iter((0..cpus).map(processor));
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    entries.push([io_apic, layout::IO_APIC.to_le_bytes()].concat());
    let pins = 0..layout::IO_APIC_PINS;
    entries.extend(pins.map(|pin| interrupt(IO_INTERRUPT, VECTORED, pin, cpus, pin)));
    entries.push(interrupt(LOCAL_INTERRUPT, FROM_PIC, 0, 0, 0));
    entries.push(interrupt(LOCAL_INTERRUPT, NMI, 0, ALL_APICS, 1));
    entries
}

/// The byte that brings the sum to zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_sub(byte))
}
