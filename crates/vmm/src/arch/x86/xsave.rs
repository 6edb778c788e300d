//! A vCPU's XSAVE area. With AMX it is larger than `struct kvm_xsave`.

use std::io;

use kvm_bindings::{Xsave, kvm_xsave};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};

/// How many 32-bit words this host's KVM may read or write beyond the structure.
///
/// It cannot grow once the process has a vCPU, so ask for it after making one.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExtraWords(usize);

impl ExtraWords {
    pub fn of_host(kvm: &Kvm) -> Self {
        Self::from_capability(kvm.check_extension_int(Cap::Xsave2))
    }

    pub fn of_vm(vm: &VmFd) -> Self {
        Self::from_capability(vm.check_extension_int(Cap::Xsave2))
    }

    /// Before Linux 5.17 the answer is 0, and the structure holds everything.
    fn from_capability(size: i32) -> Self {
        let size = usize::try_from(size).unwrap_or(0);
        let extra_bytes = size.saturating_sub(size_of::<kvm_xsave>());
        Self(extra_bytes.div_ceil(size_of::<u32>()))
    }
}

/// Returns the structure, and the words that follow it.
pub fn read(vcpu: &VcpuFd, extra: ExtraWords) -> io::Result<(Box<kvm_xsave>, Vec<u32>)> {
    if extra.0 == 0 {
        return Ok((Box::new(vcpu.get_xsave()?), Vec::new()));
    }
    let mut area = Xsave::new(extra.0).map_err(io::Error::other)?;
    // SAFETY: the area has the size that KVM has asked for.
    unsafe { vcpu.get_xsave2(&mut area) }?;
    let start = kvm_xsave {
        region: area.as_fam_struct_ref().xsave.region,
        ..Default::default()
    };
    Ok((Box::new(start), area.as_slice().into()))
}

/// `rest` may be of any length. The area's header says which components it holds, and KVM refuses
/// one that the vCPU lacks.
pub fn write(vcpu: &VcpuFd, extra: ExtraWords, start: &kvm_xsave, rest: &[u32]) -> io::Result<()> {
    if extra.0 == 0 {
        // This fails if the vCPU's area is larger than the structure after all.
        vcpu.get_xsave()?;
    }
    let mut area = Xsave::new(extra.0).map_err(io::Error::other)?;
    // SAFETY: the area's length is not touched.
    unsafe { area.as_mut_fam_struct() }.xsave.region = start.region;
    for (word, saved) in area.as_mut_slice().iter_mut().zip(rest) {
        *word = *saved;
    }
    // SAFETY: the area has the size that KVM has asked for, or has just been shown to suffice.
    unsafe { vcpu.set_xsave2(&area) }?;
    Ok(())
}
