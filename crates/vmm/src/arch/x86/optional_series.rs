//! Switches on, for one VM, the kernel series that have nothing to do with the PMU.

use kvm_bindings::kvm_enable_cap;
use kvm_ioctls::{Kvm, VmFd};
use tallyvm_vpmu::uapi::{KVM_CAP_SPIN_BOOST, KVM_CAP_X86_EMULATOR_FILTER};
use tallyvm_vpmu::{self as pmu, Presence, Refusal, Series};

use crate::config::{EmulatorFilter, SpinBoost};
use crate::error::{Context, Error, Result, invalid};

pub fn set_spin_boost(vm: &VmFd, boost: SpinBoost) -> Result<()> {
    let flags =
        u32::from(boost.ipi) | u32::from(boost.relaxed) << 1 | u32::from(boost.deboost) << 2;
    if !enable(vm, KVM_CAP_SPIN_BOOST, flags)? {
        return Err(missing(Series::SpinBoost));
    }
    Ok(())
}

/// Call this before the first vCPU is made.
pub fn set_emulator_filter(kvm: &Kvm, vm: &VmFd, filter: EmulatorFilter) -> Result<()> {
    let mode = match filter {
        EmulatorFilter::Off => 0,
        EmulatorFilter::Count => 1,
        EmulatorFilter::Enforce => 2,
    };
    if enable(vm, KVM_CAP_X86_EMULATOR_FILTER, mode)? {
        return Ok(());
    }
    if pmu::Host::probe(kvm).series(Series::EmulatorFilter) != Presence::Present {
        return Err(missing(Series::EmulatorFilter));
    }
    invalid(
        "KVM needs its whole emulator on this host, so that cannot be filtered; use an Intel host \
         where kvm_intel has ept and unrestricted_guest on, and allow_smaller_maxphyaddr and \
         kvm.enable_vmware_backdoor are off"
            .into(),
    )
}

/// Returns false if KVM lacks one of the flags.
fn enable(vm: &VmFd, capability: u32, flags: u32) -> Result<bool> {
    if flags == 0 {
        return Ok(true);
    }
    let supported = u32::try_from(vm.check_extension_raw(capability.into())).unwrap_or(0);
    if flags & !supported != 0 {
        return Ok(false);
    }
    let request = kvm_enable_cap {
        cap: capability,
        args: [flags.into(), 0, 0, 0],
        ..Default::default()
    };
    vm.enable_cap(&request)
        .context("enable a capability of KVM's")?;
    Ok(true)
}

fn missing(series: Series) -> Error {
    Error::Pmu(Refusal::MissingSeries(series).into())
}
