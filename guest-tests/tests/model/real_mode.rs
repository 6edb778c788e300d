//! A guest of a few instructions, under KVM alone.

use kvm_bindings::{kvm_regs, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

pub const CODE: u64 = 0x400;
pub const STACK: u64 = 0x1000;
pub const HANDLER: u64 = 0xf000;

/// Runs `code` in a new VM, to its end or to an exception, and returns the registers.
pub fn run_in_real_mode(code: &[u8]) -> kvm_regs {
    run_and_inspect(code, |_| (), |vcpu| vcpu.get_regs().unwrap())
}

/// The same, for a vCPU that the caller prepares and then inspects.
pub fn run_and_inspect<T>(
    code: &[u8],
    prepare: impl FnOnce(&VcpuFd),
    inspect: impl FnOnce(&VcpuFd) -> T,
) -> T {
    const SIZE: u32 = 0x10000;
    const HLT: u8 = 0xf4;
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), SIZE as usize)]).unwrap();
    let write = |address, bytes: &[u8]| memory.write_slice(bytes, GuestAddress(address)).unwrap();
    write(0, &HANDLER.to_le_bytes()[..4].repeat(32));
    write(CODE, &[code, &[HLT]].concat());
    write(HANDLER, &[HLT]);

    let vm = Kvm::new().unwrap().create_vm().unwrap();
    let region = kvm_userspace_memory_region {
        memory_size: SIZE.into(),
        userspace_addr: memory.get_host_address(GuestAddress(0)).unwrap() as u64,
        ..Default::default()
    };
    // SAFETY: `memory` is mapped at that address, and outlives the VM.
    unsafe { vm.set_user_memory_region(region) }.unwrap();
    let mut vcpu = vm.create_vcpu(0).unwrap();
    prepare(&vcpu);
    let mut segments = vcpu.get_sregs().unwrap();
    (segments.cs.base, segments.cs.selector) = (0, 0);
    vcpu.set_sregs(&segments).unwrap();
    let registers = kvm_regs {
        rip: CODE,
        rsp: STACK,
        rflags: 2,
        ..Default::default()
    };
    vcpu.set_regs(&registers).unwrap();
    assert!(matches!(vcpu.run(), Ok(VcpuExit::Hlt)));
    inspect(&vcpu)
}
