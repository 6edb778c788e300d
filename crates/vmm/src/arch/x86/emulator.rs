//! An instruction that the filter for KVM's emulator has refused.

use std::fmt;

use iced_x86::{Decoder, DecoderOptions};
use kvm_bindings::KVM_INTERNAL_ERROR_EMULATION;
use kvm_ioctls::VcpuFd;

const FLAG_FILTERED: u64 = 1 << 32;
/// The flags, and then the count of the instruction's bytes and those bytes.
const HEADER_WORDS: usize = 3;

/// Why KVM was about to emulate an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EmulatorContext {
    /// The guest had accessed a device's register, or an address where nothing is.
    Mmio,
    /// It had executed `INS` or `OUTS`.
    StringIo,
    /// It had accessed a descriptor-table register, on a processor without UMIP.
    DescriptorTable,
    /// It had executed an instruction that the processor lacks.
    InvalidOpcode,
    /// None of those.
    Other,
}

impl fmt::Display for EmulatorContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Mmio => "MMIO",
            Self::StringIo => "string I/O",
            Self::DescriptorTable => "descriptor table",
            Self::InvalidOpcode => "invalid opcode",
            Self::Other => "other",
        })
    }
}

/// An instruction that does not belong in its context.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EmulatorRefusal {
    /// Its mnemonic, such as `add`.
    pub instruction: String,
    /// Its encoding.
    pub bytes: Vec<u8>,
    /// Its address in the guest.
    pub address: u64,
    /// Why KVM was to emulate it.
    pub context: EmulatorContext,
    /// Whether it was in ring 0.
    pub is_in_kernel: bool,
    /// Whether the machine has ended for it.
    pub has_ended_the_machine: bool,
}

impl EmulatorRefusal {
    /// Call this after `KVM_EXIT_INTERNAL_ERROR`. Gives `None` if that has another cause.
    pub(crate) fn of(vcpu: &mut VcpuFd) -> Option<Self> {
        // SAFETY: It is the member that KVM has filled in, and is all integers.
        let error = unsafe { vcpu.get_kvm_run().__bindgen_anon_1.internal };
        let words = error.data.get(..error.ndata as usize)?;
        let (&[flags, first, second], rest) = words.split_first_chunk::<HEADER_WORDS>()?;
        let &[context, ring, bits, address] = rest.last_chunk()?;
        if error.suberror != KVM_INTERNAL_ERROR_EMULATION || flags & FLAG_FILTERED == 0 {
            return None;
        }

        let fetched = [first, second].map(u64::to_le_bytes);
        let (&length, fetched) = fetched.as_flattened().split_first()?;
        let fetched = fetched.get(..length.into())?;
        let decoder = Decoder::try_new(bits.try_into().ok()?, fetched, DecoderOptions::NONE);
        let decoded = decoder.ok()?.decode();
        Some(Self {
            instruction: format!("{:?}", decoded.mnemonic()).to_lowercase(),
            bytes: fetched.get(..decoded.len()).unwrap_or(fetched).into(),
            address,
            context: match context {
                1 => EmulatorContext::Mmio,
                2 => EmulatorContext::StringIo,
                3 => EmulatorContext::DescriptorTable,
                4 => EmulatorContext::InvalidOpcode,
                _ => EmulatorContext::Other,
            },
            is_in_kernel: ring == 0,
            has_ended_the_machine: false,
        })
    }
}

impl fmt::Display for EmulatorRefusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = Vec::from_iter(self.bytes.iter().map(|byte| format!("{byte:02x}")));
        let mode = if self.is_in_kernel { "kernel" } else { "user" };
        write!(
            formatter,
            "`{}` ({}) at {:#x} in {mode} mode, in the context \"{}\"",
            self.instruction,
            bytes.join(" "),
            self.address,
            self.context
        )
    }
}
