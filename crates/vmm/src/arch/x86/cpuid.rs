//! What CPUID tells the guest: the host's features, on one package.

use std::arch::x86_64::__cpuid;
use std::io;
use std::ops::RangeInclusive;

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};

use super::amx;
use crate::error::{Context, Result};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const HYPERVISOR: u32 = 0x4000_0000;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const BRAND_STRING: RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const ECX_VMX: u32 = 1 << 5;
const ECX_TSC_DEADLINE: u32 = 1 << 24;
const ECX_HYPERVISOR: u32 = 1 << 31;
const EDX_HTT: u32 = 1 << 28;
const EXTENDED_ECX_SVM: u32 = 1 << 2;

pub fn host_is_qemu_tcg() -> bool {
    let leaf = __cpuid(HYPERVISOR);
    [leaf.ebx, leaf.ecx, leaf.edx]
        .map(u32::to_le_bytes)
        .concat()
        == b"TCGTCGTCGTCG"
}

/// All that KVM supports, less nested virtualization.
pub fn features(kvm: &Kvm) -> Result<CpuId> {
    let mut cpuid = kvm
        .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
        .context("ask KVM for its CPUID")?;
    for entry in cpuid.as_mut_slice() {
        match entry.function {
            FEATURES => {
                entry.ecx = entry.ecx & !ECX_VMX | ECX_HYPERVISOR;
                if kvm.check_extension(Cap::TscDeadlineTimer) {
                    entry.ecx |= ECX_TSC_DEADLINE;
                }
            }
            EXTENDED_FEATURES => entry.ecx &= !EXTENDED_ECX_SVM,
            // KVM leaves it blank.
            function if BRAND_STRING.contains(&function) => {
                let host = __cpuid(function);
                entry.eax = host.eax;
                entry.ebx = host.ebx;
                entry.ecx = host.ecx;
                entry.edx = host.edx;
            }
            _ => {}
        }
    }
    amx::hide_unless_usable(cpuid.as_mut_slice());
    Ok(cpuid)
}

#[derive(Clone, Copy)]
pub struct Topology {
    count: u32,
    /// Of each core.
    threads: u32,
}

impl Topology {
    pub fn new(cpus: u8, has_smt: bool) -> Self {
        Self {
            count: cpus.into(),
            threads: if has_smt && cpus > 1 { 2 } else { 1 },
        }
    }
}

/// The CPUID of vCPU `index`. Its APIC ID is its index.
pub fn with_topology(features: &CpuId, index: u8, topology: Topology) -> Result<CpuId> {
    let id = u32::from(index);
    let Topology { count, threads } = topology;
    let ids = count.next_power_of_two();
    let is_amd = features
        .as_slice()
        .iter()
        .any(|entry| entry.function == 0 && matches!(&entry.ebx.to_le_bytes(), b"Auth" | b"Hygo"));

    let mut entries = Vec::new();
    for mut entry in features.as_slice().iter().copied() {
        match entry.function {
            FEATURES => {
                set(&mut entry.ebx, 24..=31, id);
                set(&mut entry.ebx, 16..=23, if is_amd { count } else { ids });
                entry.edx |= EDX_HTT;
            }
            INTEL_CACHES if is_cache(&entry) => {
                set(&mut entry.eax, 26..=31, ids / threads - 1);
                share_cache(&mut entry, threads, ids);
            }
            AMD_CACHES if is_cache(&entry) => share_cache(&mut entry, threads, count),
            TOPOLOGY | TOPOLOGY_V2 => {
                if entry.index == 0 {
                    entries.extend(levels(entry.function, id, topology));
                }
                continue;
            }
            AMD_SIZES if is_amd => {
                set(&mut entry.ecx, 0..=7, count - 1);
                set(&mut entry.ecx, 12..=15, ids.ilog2());
            }
            // The extended APIC ID; the core, and its number of threads; node 0 of one.
            AMD_TOPOLOGY => {
                (entry.eax, entry.ebx, entry.ecx) = (id, id / threads, 0);
                set(&mut entry.ebx, 8..=15, threads - 1);
            }
            _ => {}
        }
        entries.push(entry);
    }
    CpuId::from_entries(&entries)
        .map_err(io::Error::other)
        .context("build a vCPU's CPUID")
}

fn is_cache(entry: &kvm_cpuid_entry2) -> bool {
    entry.eax & 0x1f != 0
}

/// A core's `threads` share the first two levels of cache, and `all` share the rest.
fn share_cache(entry: &mut kvm_cpuid_entry2, threads: u32, all: u32) {
    let level = entry.eax >> 5 & 0b111;
    let sharers = if level > 2 { all } else { threads };
    set(&mut entry.eax, 14..=25, sharers - 1);
}

/// The thread level, the core level, and the end of the list.
fn levels(function: u32, id: u32, Topology { count, threads }: Topology) -> [kvm_cpuid_entry2; 3] {
    let id_bits = count.next_power_of_two().ilog2();
    let levels = [
        (0, 1, threads.ilog2(), threads),
        (1, 2, id_bits, count),
        (2, 0, 0, 0),
    ];
    levels.map(|(index, kind, shift, processors)| kvm_cpuid_entry2 {
        function,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax: shift,
        ebx: processors,
        ecx: kind << 8 | index,
        edx: id,
        ..Default::default()
    })
}

fn set(register: &mut u32, bits: RangeInclusive<u32>, value: u32) {
    let mask = u32::MAX >> (31 - bits.end()) & u32::MAX << bits.start();
    *register = *register & !mask | value << bits.start();
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The leaves of vCPU 4 of 6, on a host whose own topology has every bit set.
    fn leaves(vendor: &[u8; 4], has_smt: bool) -> impl Fn(u32, u32) -> [u32; 4] {
        let leaf = |function, index, eax, ebx| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx,
            ecx: u32::MAX,
            ..Default::default()
        };
        let cache = |function, level: u32| leaf(function, level, !0x3fff | level << 5 | 3, 0);
        let mut host = vec![leaf(0, 0, 0x1f, u32::from_le_bytes(*vendor))];
        let others = [FEATURES, TOPOLOGY, TOPOLOGY_V2, AMD_SIZES, AMD_TOPOLOGY];
        host.extend(others.map(|function| leaf(function, 0, u32::MAX, u32::MAX)));
        for function in [INTEL_CACHES, AMD_CACHES] {
            host.extend([cache(function, 2), cache(function, 3)]);
        }
        let guest = with_topology(
            &CpuId::from_entries(&host).unwrap(),
            4,
            Topology::new(6, has_smt),
        )
        .unwrap();
        move |function, index| {
            let mut entries = guest.as_slice().iter();
            let entry = entries.find(|e| (e.function, e.index) == (function, index));
            entry.map(|e| [e.eax, e.ebx, e.ecx, e.edx]).unwrap()
        }
    }

    #[test]
    fn intel_counts_addressable_ids() {
        let leaf = leaves(b"Genu", false);
        assert_eq!(leaf(FEATURES, 0)[1], 0x0408_ffff);
        assert_eq!(leaf(INTEL_CACHES, 2)[0] >> 14, 7 << 12);
        assert_eq!(leaf(INTEL_CACHES, 3)[0] >> 14, 7 << 12 | 7);
        for function in [TOPOLOGY, TOPOLOGY_V2] {
            assert_eq!(leaf(function, 0), [0, 1, 0x100, 4]);
            assert_eq!(leaf(function, 1), [3, 6, 0x201, 4]);
            assert_eq!(leaf(function, 2), [0, 0, 2, 4]);
        }
    }

    #[test]
    fn amd_counts_processors() {
        let leaf = leaves(b"Auth", false);
        assert_eq!(leaf(FEATURES, 0)[1], 0x0406_ffff);
        assert_eq!(leaf(AMD_SIZES, 0)[2] & 0xf0ff, 0x3005);
        assert_eq!(leaf(AMD_CACHES, 2)[0] >> 14 & 0xfff, 0);
        assert_eq!(leaf(AMD_CACHES, 3)[0] >> 14 & 0xfff, 5);
        assert_eq!(leaf(AMD_TOPOLOGY, 0)[..3], [4, 4, 0]);
    }

    #[test]
    fn with_smt_two_threads_share_a_core_and_its_caches() {
        let leaf = leaves(b"Genu", true);
        assert_eq!(leaf(INTEL_CACHES, 2)[0] >> 14, 3 << 12 | 1);
        assert_eq!(leaf(INTEL_CACHES, 3)[0] >> 14, 3 << 12 | 7);
        assert_eq!(leaf(TOPOLOGY, 0), [1, 2, 0x100, 4]);
        assert_eq!(leaf(TOPOLOGY, 1), [3, 6, 0x201, 4]);

        let leaf = leaves(b"Auth", true);
        assert_eq!(leaf(AMD_CACHES, 2)[0] >> 14 & 0xfff, 1);
        assert_eq!(leaf(AMD_TOPOLOGY, 0)[..3], [4, 0x102, 0]);
    }
}
