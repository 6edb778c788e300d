//! A guest's access to its local APIC, in whichever mode that is.

use crate::guest::{rdmsr, wrmsr};

pub const XAPIC_BASE: u64 = 0xfee0_0000;
const APIC_BASE_MSR: u32 = 0x1b;
const X2APIC_MSRS: u32 = 0x800;

pub const XAPIC: u64 = 0;
pub const X2APIC: u64 = 1 << 10;

const END_OF_INTERRUPT: u32 = 0xb0;
pub const SPURIOUS_VECTOR: u32 = 0xf0;
const IN_SERVICE: u32 = 0x100;
const INTERRUPT_COMMAND: u32 = 0x300;
const LVT_TIMER: u32 = 0x320;
pub const LVTPC: u32 = 0x340;
const TIMER_COUNT: u32 = 0x380;
const TIMER_DIVIDER: u32 = 0x3e0;

pub const SOFTWARE_ENABLE: u32 = 0x1ff;
pub const AS_NMI: u32 = 0x400;
pub const MASKED: u32 = 1 << 16;
/// The APIC delivers no vector below this.
pub const FIRST_VECTOR: u8 = 16;

pub fn enable(mode: u64) {
    wrmsr(APIC_BASE_MSR, rdmsr(APIC_BASE_MSR) | mode);
    write(SPURIOUS_VECTOR, SOFTWARE_ENABLE);
}

fn is_x2apic() -> bool {
    rdmsr(APIC_BASE_MSR) & X2APIC != 0
}

/// The register in x2APIC mode.
pub fn msr(register: u32) -> u32 {
    X2APIC_MSRS + (register >> 4)
}

fn in_memory(register: u32) -> *mut u32 {
    (XAPIC_BASE + u64::from(register)) as *mut u32
}

#[expect(clippy::cast_possible_truncation, reason = "registers have 32 bits")]
pub fn read(register: u32) -> u32 {
    if is_x2apic() {
        return rdmsr(msr(register)) as u32;
    }
    // SAFETY: the VM maps the APIC's page at its physical address.
    unsafe { in_memory(register).read_volatile() }
}

pub fn write(register: u32, value: u32) {
    if is_x2apic() {
        return write_x2apic(register, value);
    }
    // SAFETY: as above.
    unsafe { in_memory(register).write_volatile(value) }
}

/// Spares the exit that finding the mode costs.
pub fn write_x2apic(register: u32, value: u32) {
    wrmsr(msr(register), value.into());
}

/// Sends a vector, or [`AS_NMI`], in x2APIC mode. The destination is APIC ID 0, the vCPU's own.
pub fn send_to_self(interrupt: u32) {
    write_x2apic(INTERRUPT_COMMAND, interrupt);
}

/// Has `vector` raised once. KVM's APIC bus ticks every nanosecond.
pub fn start_timer(vector: u32, nanoseconds: u32) {
    const BY_ONE: u32 = 0b1011;
    write(TIMER_DIVIDER, BY_ONE);
    write(LVT_TIMER, vector);
    write(TIMER_COUNT, nanoseconds);
}

/// Ends the interrupt that is in service, and returns its vector.
pub fn acknowledge() -> u32 {
    let in_word = |word: u32| Some(word * 32 + read(IN_SERVICE + word * 16).checked_ilog2()?);
    let vector = (0..8).find_map(in_word).unwrap_or(0);
    write(END_OF_INTERRUPT, 0);
    vector
}
