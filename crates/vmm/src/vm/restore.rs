//! The steps that give a new machine a snapshot's state.

use std::io;

use kvm_bindings::CpuId;
use kvm_ioctls::{VcpuFd, VmFd};
use tallyvm_vpmu as pmu;
use vm_memory::{Bytes, GuestAddress};

use crate::arch::x86::{self, Processor, layout};
use crate::devices::DeviceManager;
use crate::error::{Context, Error, Result};
use crate::memory::GuestRam;
use crate::snapshot::Snapshot;
use crate::sys::random;

/// All but their PMUs, which their own threads restore. Also restores the interrupt controllers.
pub fn vcpus(
    snapshot: &Snapshot,
    vm: &VmFd,
    plan: &pmu::Plan,
    offered: &CpuId,
) -> Result<(Processor, Vec<VcpuFd>)> {
    let unfit = |problem| {
        Error::snapshot(
            &snapshot.path,
            format!("{problem}; use a host like its own"),
        )
    };
    let state = &snapshot.state;
    state.processor.check(offered).map_err(unfit)?;
    let vcpus = x86::create_vcpus(vm, plan, &state.processor.cpuid()?, snapshot.machine())?;
    let processor = state.processor.in_vm(vm);
    for (vcpu, saved) in vcpus.iter().zip(&state.vcpus) {
        processor.restore_tsc_rate(vcpu).map_err(unfit)?;
        let restored = saved.restore(vcpu, &processor);
        restored.map_err(|error| unfit(error.to_string()))?;
    }
    state.chips.restore(vm, snapshot.advances_clock)?;
    Ok((processor, vcpus))
}

pub fn devices(snapshot: &Snapshot, devices: &DeviceManager) -> Result<()> {
    let problem = "a device cannot take its state; take a new one";
    let restored = devices.restore(&snapshot.state.devices);
    restored.map_err(|_| Error::snapshot(&snapshot.path, problem))
}

/// Gives the guest a new generation ID, on which Linux reseeds itself.
pub fn announce_clone(vm: &VmFd, memory: &GuestRam) -> Result<()> {
    memory
        .write_slice(&random::bytes::<16>()?, GuestAddress(layout::GENERATION_ID))
        .map_err(io::Error::other)
        .context("write to the guest's memory")?;
    for level in [true, false] {
        vm.set_irq_line(layout::GENERATION_IRQ, level)
            .context("tell the guest that it is a clone")?;
    }
    Ok(())
}
