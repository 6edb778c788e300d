//! The x86-64 machine: its memory, processors, firmware tables and boot protocol.

mod acpi;
pub mod amx;
mod boot;
mod chipset;
pub mod cmdline;
mod compatibility;
mod cpuid;
pub mod kernel;
pub mod layout;
pub mod memory;
mod mp_table;
mod nmi;
mod registers;
mod state;
#[cfg(test)]
mod tests;
mod xsave;

use kvm_bindings::CpuId;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

pub use boot::load;
pub use chipset::Chipset;
pub use nmi::inject_nmi;
pub use state::{ChipState, Processor, VcpuState};

use crate::error::{Context, Result};
use crate::{Machine, pmu};

/// The CPUID that this host gives a guest, before its topology is filled in.
pub fn features(kvm: &Kvm, plan: &pmu::Plan) -> Result<CpuId> {
    let mut features = cpuid::features(kvm)?;
    plan.configure_cpuid(&mut features);
    Ok(features)
}

pub fn create_vcpus(
    vm: &VmFd,
    plan: &pmu::Plan,
    features: &CpuId,
    machine: &Machine,
) -> Result<Vec<VcpuFd>> {
    let topology = cpuid::Topology::new(machine.cpu_count(), machine.has_smt);
    let create = |index: u8| {
        let vcpu = plan.create_vcpu(vm, index.into())?;
        vcpu.set_cpuid2(&cpuid::with_topology(features, index, topology)?)
            .context("set a vCPU's CPUID")?;
        plan.configure_vcpu(&vcpu)?;
        Ok(vcpu)
    };
    (0..machine.cpu_count()).map(create).collect()
}

/// Leaves the vCPUs as firmware would, with the first at the kernel's entry point.
pub fn prepare_boot(vcpus: &[VcpuFd], entry: u64) -> Result<()> {
    vcpus.iter().try_for_each(registers::set_firmware_msrs)?;
    (vcpus.first()).map_or(Ok(()), |vcpu| registers::enter_long_mode(vcpu, entry))
}
