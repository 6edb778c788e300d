//! What only a processor that the lab lacks would show, against a stand-in for its KVM.

#![allow(clippy::cast_possible_truncation)]

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::slice;

use kvm_bindings::*;
use libc::{SYS_arch_prctl, SYS_ioctl, SYS_openat, seccomp_data};
use rustix::fs::{MemfdFlags, memfd_create};

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::*;
use crate::config::Machine;
use crate::sys::intercept::{Answer, intercept};
use tallyvm_vpmu as pmu;

// The numbers of KVM's ioctls.
const CREATE_VM: u8 = 0x01;
const CHECK_EXTENSION: u8 = 0x03;
const GET_VCPU_MMAP_SIZE: u8 = 0x04;
const GET_SUPPORTED_CPUID: u8 = 0x05;
const GET_MSR_INDEX_LIST: u8 = 0x02;
const CREATE_VCPU: u8 = 0x41;
const GET_MSRS: u8 = 0x88;
const SET_MSRS: u8 = 0x89;
const GET_XSAVE: u8 = 0xa4;
const SET_XSAVE: u8 = 0xa5;
const GET_ONE_REG: u8 = 0xab;
const SET_ONE_REG: u8 = 0xac;
const GET_XSAVE2: u8 = 0xcf;

const TILE_CONFIG: u32 = 1 << 17;
const TILE_DATA: u32 = 1 << 18;
const AMX_TILE: u32 = 1 << 24;
const SHADOW_STACK: u32 = 1 << 7;
const XSAVE_SIZE_WITH_AMX: usize = 11008;
const GUEST_SSP: u64 = 0x2030_0003_0000_0000;

/// Sapphire Rapids. Without permission it offers half of AMX's state, as Linux 6.1 does.
#[derive(Default)]
struct FakeKvm {
    grants_amx: bool,
    has_amx: bool,
    arch_capabilities: u64,
    xsave: Vec<u8>,
    shadow_stack_pointer: u64,
}

impl FakeKvm {
    fn new(grants_amx: bool) -> Self {
        Self {
            grants_amx,
            xsave: vec![0; XSAVE_SIZE_WITH_AMX],
            ..Self::default()
        }
    }

    /// Runs `work` with a new VM, its CPUID and its one vCPU.
    fn run<T: Send>(&mut self, work: impl FnOnce(Parts) -> T + Send) -> T {
        let mut value = None;
        intercept(
            &[SYS_arch_prctl, SYS_ioctl, SYS_openat],
            || value = Some(work(Parts::new())),
            |call| self.answer(call),
        );
        value.unwrap()
    }

    fn answer(&mut self, call: &seccomp_data) -> Answer {
        let [first, second, third, ..] = call.args;
        match call.nr.into() {
            // SAFETY: the argument is a path, whose thread waits for the answer.
            libc::SYS_openat if unsafe { CStr::from_ptr(second as _) } == c"/dev/kvm" => new_file(),
            libc::SYS_arch_prctl if [first, second] == [0x1025, 18] && self.grants_amx => {
                self.has_amx = true;
                Answer::Return(0)
            }
            libc::SYS_arch_prctl => Answer::Fail(libc::EBUSY),
            // SAFETY: these are the arguments of an ioctl, whose thread waits for the answer.
            libc::SYS_ioctl => unsafe { self.ioctl(second as u8, third) },
            _ => Answer::Continue,
        }
    }

    fn xsave_size(&self) -> usize {
        if self.has_amx {
            XSAVE_SIZE_WITH_AMX
        } else {
            size_of::<kvm_xsave>()
        }
    }

    fn cpuid(&self) -> [kvm_cpuid_entry2; 3] {
        let leaf = |function, eax, ecx, edx| kvm_cpuid_entry2 {
            function,
            eax,
            ecx,
            edx,
            ..Default::default()
        };
        let data = if self.has_amx { TILE_DATA } else { 0 };
        [
            leaf(7, 0, SHADOW_STACK, AMX_TILE),
            leaf(0xd, 0b111 | TILE_CONFIG | data, 0, 0),
            leaf(0x1d, 1, 0, 0),
        ]
    }

    /// # Safety
    ///
    /// `argument` must be what KVM's ioctl of this number takes.
    unsafe fn ioctl(&mut self, number: u8, argument: u64) -> Answer {
        let size = self.xsave_size();
        // SAFETY: each arm touches only what KVM would.
        unsafe {
            match number {
                CREATE_VM | CREATE_VCPU => return new_file(),
                GET_VCPU_MMAP_SIZE => return Answer::Return(4096),
                CHECK_EXTENSION if argument == u64::from(KVM_CAP_XSAVE2) => {
                    return Answer::Return(size as i64);
                }
                GET_SUPPORTED_CPUID => {
                    let list = &mut *(argument as *mut kvm_cpuid2);
                    list.nent = 3;
                    list.entries.as_mut_slice(3).copy_from_slice(&self.cpuid());
                }
                GET_MSR_INDEX_LIST => {
                    let list = &mut *(argument as *mut kvm_msr_list);
                    list.nmsrs = 1;
                    list.indices.as_mut_slice(1)[0] = 0x10a;
                }
                GET_MSRS | SET_MSRS => {
                    let list = &mut *(argument as *mut kvm_msrs);
                    for msr in list.entries.as_mut_slice(list.nmsrs as usize) {
                        if number == GET_MSRS && msr.index == 0x10a {
                            msr.data = self.arch_capabilities;
                        }
                    }
                    return Answer::Return(list.nmsrs.into());
                }
                GET_XSAVE if self.has_amx => return Answer::Fail(libc::EINVAL),
                GET_XSAVE | GET_XSAVE2 => {
                    let area = slice::from_raw_parts_mut(argument as *mut u8, size);
                    area.copy_from_slice(&self.xsave[..size]);
                }
                SET_XSAVE => self.xsave = slice::from_raw_parts(argument as *const u8, size).into(),
                GET_ONE_REG | SET_ONE_REG => {
                    let register = *(argument as *const kvm_one_reg);
                    assert_eq!(register.id, GUEST_SSP);
                    let value = register.addr as *mut u64;
                    if number == GET_ONE_REG {
                        value.write_unaligned(self.shadow_stack_pointer);
                    } else {
                        self.shadow_stack_pointer = value.read_unaligned();
                    }
                }
                _ => {}
            }
        }
        Answer::Return(0)
    }

    /// The state goes through the snapshot's encoding.
    fn save(&mut self) -> Vec<u8> {
        self.run(|parts| {
            let processor = Processor::describe(&parts.kvm, &parts.cpuid, &parts.vcpus).unwrap();
            let state = VcpuState::save(&parts.vcpus[0], &processor, &parts.plan).unwrap();
            let mut bytes = Vec::new();
            ciborium::into_writer(&(processor, state), &mut bytes).unwrap();
            bytes
        })
    }

    fn restore(&mut self, bytes: &[u8]) -> Result<(), String> {
        let (processor, state): (Processor, VcpuState) =
            ciborium::de::from_reader_with_buffer(bytes, &mut [0; 8192]).unwrap();
        self.run(|parts| {
            processor.check(&parts.cpuid)?;
            let restored = state.restore(&parts.vcpus[0], &processor.in_vm(&parts.vm));
            restored.map_err(|error| error.to_string())
        })
    }
}

fn new_file() -> Answer {
    let file = File::from(memfd_create("kvm", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(4096).unwrap();
    Answer::Return(file.into_raw_fd().into())
}

struct Parts {
    kvm: Kvm,
    vm: VmFd,
    plan: pmu::Plan,
    cpuid: CpuId,
    vcpus: Vec<VcpuFd>,
}

impl Parts {
    fn new() -> Self {
        let machine = Machine::default();
        let (kvm, plan) = open_kvm(&machine.pmu).unwrap();
        let vm = kvm.create_vm().unwrap();
        let cpuid = features(&kvm, &plan).unwrap();
        let vcpus = create_vcpus(&vm, &plan, &cpuid, &machine).unwrap();
        Self {
            kvm,
            vm,
            plan,
            cpuid,
            vcpus,
        }
    }
}

#[test]
fn a_guest_gets_all_of_amx_or_none_of_it() {
    for (is_granted, expected) in [
        (true, [AMX_TILE, TILE_CONFIG | TILE_DATA, 1]),
        (false, [0; 3]),
    ] {
        let cpuid = FakeKvm::new(is_granted).run(|parts| parts.cpuid);
        let [features, xsave, palettes] = cpuid.as_slice().try_into().unwrap();
        assert_eq!([features.edx, xsave.eax & !0b111, palettes.eax], expected);
    }
}

#[test]
fn a_snapshot_keeps_the_tiles_and_needs_a_host_with_them() {
    let mut origin = FakeKvm::new(true);
    fastrand::Rng::with_seed(1).fill(&mut origin.xsave);
    let saved = origin.save();
    let mut clone = FakeKvm::new(true);
    clone.restore(&saved).unwrap();
    assert!(clone.xsave == origin.xsave);
    let refusal = FakeKvm::new(false).restore(&saved).unwrap_err();
    assert!(refusal.contains("lacks features"), "{refusal}");
}

#[test]
fn a_snapshot_without_tiles_is_padded_for_a_host_with_them() {
    let mut origin = FakeKvm::new(false);
    origin.xsave[..size_of::<kvm_xsave>()].fill(7);
    let mut clone = FakeKvm::new(true);
    clone.restore(&origin.save()).unwrap();
    assert!(clone.xsave == origin.xsave);
}

#[test]
fn a_snapshot_keeps_the_shadow_stack_pointer() {
    let mut origin = FakeKvm::new(false);
    origin.shadow_stack_pointer = 0x7f12_3456_7ff8;
    let mut clone = FakeKvm::new(false);
    clone.restore(&origin.save()).unwrap();
    assert_eq!(clone.shadow_stack_pointer, origin.shadow_stack_pointer);
}

#[test]
fn a_snapshot_needs_the_immunities_that_its_guest_was_told_of() {
    const GDS_NO: u64 = 1 << 26;
    let mut origin = FakeKvm::new(false);
    origin.arch_capabilities = GDS_NO;
    let saved = origin.save();
    let refusal = FakeKvm::new(false).restore(&saved).unwrap_err();
    assert!(refusal.contains("0x4000000 of IA32_ARCH_CAP"), "{refusal}");
    origin.restore(&saved).unwrap();
}
