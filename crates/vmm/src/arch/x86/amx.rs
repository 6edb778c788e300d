//! Intel's Advanced Matrix Extensions, whose state a process must ask for before its guests can
//! have it.

use kvm_bindings::kvm_cpuid_entry2;

const ARCH_REQ_XCOMP_GUEST_PERM: libc::c_ulong = 0x1025;

// The two components of the XSAVE state.
const TILE_CONFIG: u32 = 17;
const TILE_DATA: u32 = 18;
const TILES: u32 = 1 << TILE_CONFIG | 1 << TILE_DATA;

const STRUCTURED_FEATURES: u32 = 7;
const XSAVE: u32 = 0xd;
const PALETTES: u32 = 0x1d;
const MULTIPLIER: u32 = 0x1e;

const EDX_AMX_BF16: u32 = 1 << 22;
const EDX_AMX_TILE: u32 = 1 << 24;
const EDX_AMX_INT8: u32 = 1 << 25;
const SUBLEAF_1_EAX_AMX_FP16: u32 = 1 << 21;
const SUBLEAF_1_EDX_AMX_COMPLEX: u32 = 1 << 8;

/// Linux takes this request only before the process's first vCPU. If it refuses, KVM's CPUID lacks
/// the tiles' data, which [`hide_unless_usable`] notices.
pub fn request_permission() {
    let component = libc::c_ulong::from(TILE_DATA);
    // SAFETY: no pointer is passed.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_GUEST_PERM, component) };
}

/// Without permission KVM still offers the instructions. Before Linux 6.4 it also offers the tiles'
/// configuration without their data, which a guest faults on when it enables it.
pub fn hide_unless_usable(entries: &mut [kvm_cpuid_entry2]) {
    let has_tiles = |entry: &kvm_cpuid_entry2| {
        entry.function == XSAVE && entry.index == 0 && entry.eax & TILES == TILES
    };
    if entries.iter().any(has_tiles) {
        return;
    }
    for entry in entries {
        match (entry.function, entry.index) {
            (STRUCTURED_FEATURES, 0) => entry.edx &= !(EDX_AMX_BF16 | EDX_AMX_TILE | EDX_AMX_INT8),
            (STRUCTURED_FEATURES, 1) => {
                entry.eax &= !SUBLEAF_1_EAX_AMX_FP16;
                entry.edx &= !SUBLEAF_1_EDX_AMX_COMPLEX;
            }
            (XSAVE, 0) => entry.eax &= !TILES,
            (XSAVE, TILE_CONFIG | TILE_DATA) | (PALETTES | MULTIPLIER, _) => {
                entry.eax = 0;
                entry.ebx = 0;
                entry.ecx = 0;
                entry.edx = 0;
            }
            _ => {}
        }
    }
}
