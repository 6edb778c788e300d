//! The x86-64 machine: its memory, processors, firmware tables and boot protocol.

mod acpi;
mod boot;
pub mod cmdline;
mod cpuid;
pub mod kernel;
pub mod layout;
pub mod memory;
mod mp_table;
mod nmi;
mod registers;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

pub use boot::load;
pub use nmi::inject_nmi;

use crate::error::{Context, Result};
use crate::{Config, pmu};

/// Creates the interrupt controllers and the vCPUs, with the first at the kernel's entry point.
pub fn create_vcpus(
    kvm: &Kvm,
    vm: &VmFd,
    plan: &pmu::Plan,
    config: &Config,
) -> Result<Vec<VcpuFd>> {
    vm.set_tss_address(layout::KVM_TSS)
        .context("place KVM's task state segment")?;
    vm.create_irq_chip()
        .context("create the interrupt controllers")?;
    let mut features = cpuid::features(kvm)?;
    plan.configure_cpuid(&mut features);
    let topology = cpuid::Topology::new(config.cpus, config.has_smt);

    let create = |index: u8| {
        let vcpu = plan.create_vcpu(vm, index.into())?;
        vcpu.set_cpuid2(&cpuid::with_topology(&features, index, topology)?)
            .context("set a vCPU's CPUID")?;
        registers::set_firmware_msrs(&vcpu)?;
        plan.configure_vcpu(&vcpu)?;
        if index == 0 {
            registers::enter_long_mode(&vcpu, config.kernel.entry)?;
        }
        Ok(vcpu)
    };
    (0..config.cpus).map(create).collect()
}
