//! The architectural PMU's registers, and a host's access to them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use kvm_bindings::{Msrs, kvm_msr_entry};

/// The first general counter; writes are sign-extended from 32 bits.
pub const PMC0: u32 = 0xc1;
/// The first general counter, with full-width writes.
pub const A_PMC0: u32 = 0x4c1;
/// The first general counter's event selector.
pub const EVTSEL0: u32 = 0x186;
/// The first fixed counter, which counts instructions.
pub const FIXED_CTR0: u32 = 0x309;
/// Four control bits for each fixed counter.
pub const FIXED_CTR_CTRL: u32 = 0x38d;
/// One overflow bit for each counter.
pub const GLOBAL_STATUS: u32 = 0x38e;
/// One enable bit for each counter.
pub const GLOBAL_CTRL: u32 = 0x38f;
/// Clears bits of [`GLOBAL_STATUS`].
pub const GLOBAL_STATUS_RESET: u32 = 0x390;

/// The selector for retired instructions.
pub const EVENT_INSTRUCTIONS: u64 = 0xc0;
/// The selector for retired branches.
pub const EVENT_BRANCHES: u64 = 0xc4;
/// Selector bit: count in rings 1 to 3.
pub const EVTSEL_USR: u64 = 1 << 16;
/// Selector bit: count in ring 0.
pub const EVTSEL_OS: u64 = 1 << 17;
/// Selector bit: raise a PMI on overflow.
pub const EVTSEL_INT: u64 = 1 << 20;
/// Selector bit: enable the counter.
pub const EVTSEL_EN: u64 = 1 << 22;

/// One CPU's MSRs, through the kernel's `msr` driver.
#[derive(Debug)]
pub struct Device(File);

impl Device {
    /// Opens the MSRs of `cpu`.
    pub fn open(cpu: usize) -> io::Result<Self> {
        let path = format!("/dev/cpu/{cpu}/msr");
        File::options().read(true).write(true).open(path).map(Self)
    }

    /// Reads an MSR; a fault is an error.
    pub fn read(&self, msr: u32) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, msr.into())?;
        Ok(u64::from_ne_bytes(bytes))
    }

    /// Reads an MSR once for each of `values`, in one system call.
    pub fn read_each(&self, msr: u32, values: &mut [[u8; 8]]) -> io::Result<()> {
        self.0.read_exact_at(values.as_flattened_mut(), msr.into())
    }

    /// Writes each of `values` to an MSR, in one system call.
    pub fn write_each(&self, msr: u32, values: &[[u8; 8]]) -> io::Result<()> {
        self.0.write_all_at(values.as_flattened(), msr.into())
    }

    /// Writes an MSR; a fault is an error.
    pub fn write(&self, msr: u32, value: u64) -> io::Result<()> {
        self.0.write_all_at(&value.to_ne_bytes(), msr.into())
    }
}

/// One MSR and its value, for KVM's ioctls.
pub fn one_msr(index: u32, data: u64) -> Msrs {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).unwrap()
}
