//! The state in which firmware would leave a processor.

use std::io;

use kvm_bindings::{Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use super::layout;
use crate::error::{Context, Result};
use crate::sys::{MIB, PAGE};

/// Flat code and data segments, at the selectors that the boot protocol names.
pub const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const BOOT_CS: u16 = 0x10;
const BOOT_DS: u16 = 0x18;

const CR0_PE: u64 = 1 << 0;
const CR0_ET: u64 = 1 << 4;
const CR0_NE: u64 = 1 << 5;
const CR0_PG: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const CR4_OSFXSR: u64 = 1 << 9;
const EFER_LME: u64 = 1 << 8;
const EFER_LMA: u64 = 1 << 10;
const RFLAGS_FIXED: u64 = 1 << 1;

const MSR_MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1 << 0;
const MSR_MTRR_DEF_TYPE: u32 = 0x2ff;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;

/// Tables that map the first 4 GiB to themselves, in pages of 2 MiB.
pub fn page_tables() -> Vec<u64> {
    const ENTRIES: usize = 512;
    const PRESENT_WRITABLE: u64 = 0b11;
    const LARGE: u64 = 1 << 7;
    let table = |index: u64| (layout::PAGE_TABLES + index * PAGE) | PRESENT_WRITABLE;

    let mut entries = vec![table(1)];
    entries.resize(ENTRIES, 0);
    entries.extend((2..6).map(table));
    entries.resize(2 * ENTRIES, 0);
    entries.extend((0..2048).map(|page| (page * 2 * MIB) | PRESENT_WRITABLE | LARGE));
    entries
}

/// Without these bits Linux shuns `rep movs`, and turns its page attribute table off.
pub fn set_firmware_msrs(vcpu: &VcpuFd) -> Result<()> {
    let entries = [MSR_MISC_ENABLE, MSR_MTRR_DEF_TYPE].map(|index| kvm_msr_entry {
        index,
        ..Default::default()
    });
    let set = || {
        let mut msrs = Msrs::from_entries(&entries).map_err(io::Error::other)?;
        vcpu.get_msrs(&mut msrs)?;
        for (msr, bits) in msrs
            .as_mut_slice()
            .iter_mut()
            .zip([FAST_STRINGS, MTRRS_ON_WRITE_BACK])
        {
            msr.data |= bits;
        }
        if vcpu.set_msrs(&msrs)? != entries.len() {
            return Err(io::Error::other("KVM refused one"));
        }
        Ok(())
    };
    set().context("set a vCPU's MSRs")
}

pub fn enter_long_mode(vcpu: &VcpuFd, entry: u64) -> Result<()> {
    let data = kvm_segment {
        selector: BOOT_DS,
        limit: u32::MAX,
        type_: 0x3,
        present: 1,
        s: 1,
        g: 1,
        db: 1,
        ..Default::default()
    };
    let mut special = vcpu.get_sregs().context("read a vCPU's registers")?;
    special.cs = kvm_segment {
        selector: BOOT_CS,
        type_: 0xb,
        l: 1,
        db: 0,
        ..data
    };
    [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
    (special.gdt.base, special.gdt.limit) = (layout::GDT, BOOT_DS + 7);
    // With no IDT, an early exception is a triple fault, which ends the machine.
    special.idt.limit = 0;
    special.cr0 = CR0_PE | CR0_ET | CR0_NE | CR0_PG;
    special.cr3 = layout::PAGE_TABLES;
    special.cr4 = CR4_PAE | CR4_OSFXSR;
    special.efer = EFER_LME | EFER_LMA;

    let general = kvm_regs {
        rip: entry,
        rsi: layout::BOOT_PARAMS,
        // Aligned as after a call, so that a payload's entry point can be an ordinary function.
        rsp: layout::STACK_TOP - 8,
        rflags: RFLAGS_FIXED,
        ..Default::default()
    };
    vcpu.set_sregs(&special)
        .and_then(|()| vcpu.set_regs(&general))
        .context("set a vCPU's registers")
}
