//! Identifies the processor and the hypervisor from CPUID.

use core::arch::x86_64::{__cpuid, __cpuid_count};

const VENDOR: u32 = 0;
const FEATURES: u32 = 1;
const FEATURES_ECX_HYPERVISOR: u32 = 1 << 31;
const TDX: u32 = 0x21;
const HYPERVISOR: u32 = 0x4000_0000;

pub fn is_intel() -> bool {
    let leaf = __cpuid(VENDOR);
    has_signature([leaf.ebx, leaf.edx, leaf.ecx], b"GenuineIntel")
}

/// A KVM that emulates Hyper-V or Xen has its signature at a later leaf, and does not count. It
/// follows their rules, under which a hypercall from user mode may fault.
pub fn is_kvm_guest() -> bool {
    let leaf = __cpuid(HYPERVISOR);
    __cpuid(FEATURES).ecx & FEATURES_ECX_HYPERVISOR != 0
        && has_signature([leaf.ebx, leaf.ecx, leaf.edx], b"KVMKVMKVM\0\0\0")
}

pub fn is_tdx_guest() -> bool {
    let leaf = __cpuid_count(TDX, 0);
    has_signature([leaf.ebx, leaf.edx, leaf.ecx], b"IntelTDX    ")
}

fn has_signature(registers: [u32; 3], signature: &[u8; 12]) -> bool {
    registers.map(u32::to_le_bytes).as_flattened() == signature
}
