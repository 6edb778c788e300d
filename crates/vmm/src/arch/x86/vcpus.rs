//! Makes the vCPUs.

use kvm_bindings::CpuId;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::{cpuid, registers};
use crate::config::Machine;
use crate::error::{Context, Result};
use tallyvm_vpmu as pmu;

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
    vcpus
        .first()
        .map_or(Ok(()), |vcpu| registers::enter_long_mode(vcpu, entry))
}
