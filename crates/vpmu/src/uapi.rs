//! The interface that the kernel series adds to KVM, as its `Documentation/virt/kvm/api.rst`
//! describes it. Most callers want [`Plan`](crate::Plan) instead.

use std::io;

use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, KVMIO, kvm_enable_cap};
use kvm_ioctls::{Kvm, VmFd};
use vmm_sys_util::ioctl::{_IOC_READ, _IOC_WRITE, ioctl_expr, ioctl_with_mut_ref, ioctl_with_ref};

/// The capability whose value is the set of supported flags.
pub const KVM_CAP_PMU_PASSTHROUGH: u32 = 4000;
/// Keeps the guest's PMU state in the hardware until the vCPU leaves the CPU.
pub const KVM_PMU_PASSTHROUGH_ENABLE: u32 = 1 << 0;
/// Lets the guest's PMIs reach it without an exit. Needs [`KVM_PMU_PASSTHROUGH_ENABLE`].
pub const KVM_PMU_PASSTHROUGH_NMI: u32 = 1 << 1;
/// Limits [`KVM_PMU_PASSTHROUGH_NMI`] to the times when the guest asks for it.
pub const KVM_PMU_PASSTHROUGH_NMI_ON_DEMAND: u32 = 1 << 2;
/// Passes RDPMC and the global MSRs through even if the guest lacks some of the hardware's counters.
pub const KVM_PMU_PASSTHROUGH_SUBSET: u32 = 1 << 3;
/// Intercepts the counter MSRs and RDPMC.
pub const KVM_PMU_PASSTHROUGH_TRAP_COUNTERS: u32 = 1 << 4;
/// Intercepts the global control and status MSRs.
pub const KVM_PMU_PASSTHROUGH_TRAP_GLOBALS: u32 = 1 << 5;
/// Passes the event selectors through. KVM refuses this together with an event filter, and on hosts
/// where the guest could then count a sibling hyperthread's events.
pub const KVM_PMU_PASSTHROUGH_SELECTORS: u32 = 1 << 6;
/// Gives the guest last branch records. KVM saves and restores them only once the guest uses them.
pub const KVM_PMU_PASSTHROUGH_LBR: u32 = 1 << 7;
/// Gives the vCPUs [`MSR_KVM_PMI_AUTO_UNMASK`]. KVM refuses this with [`KVM_PMU_PASSTHROUGH_NMI`].
pub const KVM_PMU_PASSTHROUGH_AUTO_UNMASK: u32 = 1 << 8;
/// Lets the guest write the host's LVTPC, with which it can stall the host. Needs
/// [`KVM_PMU_PASSTHROUGH_NMI`].
pub const KVM_PMU_PASSTHROUGH_LVTPC: u32 = 1 << 9;
/// Allows a fourth fixed counter and `IA32_PERF_METRICS`. Needs [`KVM_PMU_PASSTHROUGH_SUBSET`].
pub const KVM_PMU_PASSTHROUGH_TOPDOWN: u32 = 1 << 10;
/// Has KVM keep the last two general counters, and count the guest's instructions and cycles.
pub const KVM_PMU_PASSTHROUGH_METER: u32 = 1 << 11;
/// A guest that writes 1 to this MSR need not unmask its LVTPC after a PMI, which saves a VM exit.
pub const MSR_KVM_PMI_AUTO_UNMASK: u32 = 0x4b56_4df0;
/// The bit of CPUID leaf 0x4000_0001's EAX by which a VMM offers [`MSR_KVM_PMI_AUTO_UNMASK`].
pub const KVM_FEATURE_PMI_AUTO_UNMASK: u32 = 29;
/// The capability of the series `spin-boost`, whose value is the set of supported flags.
pub const KVM_CAP_SPIN_BOOST: u32 = 4001;
/// The capability of the series `emulator-filter`, whose value is the set of supported modes.
pub const KVM_CAP_X86_EMULATOR_FILTER: u32 = 4002;
/// The capability of the series `watch`, which records a guest's system calls in a ring.
pub const KVM_CAP_X86_WATCH: u32 = 4003;
/// The VM ioctl that sets the configuration.
pub const KVM_SET_PMU_PASSTHROUGH: u64 = ioctl_expr(_IOC_WRITE, KVMIO, 0xf8, CONFIG_SIZE);
/// The VM ioctl that reads the configuration in force.
pub const KVM_GET_PMU_PASSTHROUGH: u64 = ioctl_expr(_IOC_READ, KVMIO, 0xf9, CONFIG_SIZE);

const CONFIG_SIZE: u32 = 64;
const _: () = assert!(size_of::<PassthroughConfig>() == CONFIG_SIZE as usize);

/// `struct kvm_pmu_passthrough`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct PassthroughConfig {
    /// The size of this structure, in bytes.
    pub size: u32,
    /// `KVM_PMU_PASSTHROUGH_*` flags.
    pub flags: u32,
    // Private, so that later fields can take its place.
    reserved: [u64; 7],
}

impl PassthroughConfig {
    /// A configuration with `flags` and nothing else.
    pub fn new(flags: u32) -> Self {
        Self {
            size: CONFIG_SIZE,
            flags,
            reserved: [0; 7],
        }
    }

    /// Reads the configuration that is in force for `vm`.
    pub fn get(vm: &VmFd) -> io::Result<Self> {
        let mut config = Self::new(0);
        // SAFETY: the request encodes the size of `config`, so the kernel writes no more than
        // that, and any bytes are a valid `Self`.
        checked(unsafe { ioctl_with_mut_ref(vm, KVM_GET_PMU_PASSTHROUGH, &mut config) })?;
        Ok(config)
    }

    /// Applies this configuration to `vm`, which must have no vCPUs yet.
    pub fn set(&self, vm: &VmFd) -> io::Result<()> {
        // SAFETY: the request encodes the size of `self`, which the kernel only reads.
        checked(unsafe { ioctl_with_ref(vm, KVM_SET_PMU_PASSTHROUGH, self) })?;
        Ok(())
    }
}

/// Returns the flags that this host supports, or 0 if its kernel lacks the tallyvm patches.
pub fn supported_flags(kvm: &Kvm) -> u32 {
    u32::try_from(kvm.check_extension_raw(KVM_CAP_PMU_PASSTHROUGH.into())).unwrap_or(0)
}

/// CPUID alone would leave AMD's legacy counters in place, and would let the VM lock the host's
/// perf out of a mediated PMU.
pub(crate) fn disable_pmu(vm: &VmFd) -> io::Result<()> {
    // The capability is absent when KVM has no PMU to disable.
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) <= 0 {
        return Ok(());
    }
    let capability = kvm_enable_cap {
        cap: KVM_CAP_PMU_CAPABILITY,
        args: [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0],
        ..Default::default()
    };
    Ok(vm.enable_cap(&capability)?)
}

pub(crate) fn checked(ioctl_result: i32) -> io::Result<i32> {
    if ioctl_result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(ioctl_result)
}
