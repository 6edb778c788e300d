//! The KVM calls that give a VM the chosen PMU.

use std::io;

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use crate::kvm_filter::KvmFilter;
use crate::nmi::host::{Cpus, Facts, Watchdog};
use crate::nmi::hypercall::FEATURE_UNKNOWN_NMI;
use crate::perf_capabilities::{self, LBR_FORMAT, METRICS};
use crate::uapi::{
    self, KVM_FEATURE_PMI_AUTO_UNMASK, KVM_PMU_PASSTHROUGH_AUTO_UNMASK, KVM_PMU_PASSTHROUGH_LVTPC,
    KVM_PMU_PASSTHROUGH_SELECTORS, KVM_PMU_PASSTHROUGH_TOPDOWN, PassthroughConfig,
};
use crate::{Backend, Counters, Error, NoLbr, Refusal, cpuid, lbr};

/// The steps that give a VM the requested PMU on this host. The [crate's example](crate) shows the
/// order in which to call them.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) backend: Backend,
    pub(crate) notice: Option<String>,
    /// For `KVM_SET_PMU_PASSTHROUGH`, if that is the backend or KVM meters the guest.
    pub(crate) flags: u32,
    /// The host CPUs that allow NMI passthrough, if it was requested.
    pub(crate) nmi_cpus: Option<Cpus>,
    /// The guest's counters, unless they are those in KVM's supported CPUID.
    pub(crate) counters: Option<Counters>,
    pub(crate) filter: Option<KvmFilter>,
    pub(crate) lbr: Option<lbr::Kind>,
    pub(crate) is_metered: bool,
}

impl Plan {
    /// Returns how KVM will provide the counters.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Returns a warning to show to the user, such as that the plan falls back to a slower backend.
    pub fn notice(&self) -> Option<&str> {
        self.notice.as_deref()
    }

    /// Returns whether the guest gets the fourth fixed counter and the top-down metrics. It does by
    /// default with passthrough, if the host's processor and kernel can give them.
    pub fn has_topdown(&self) -> bool {
        self.has_flag(KVM_PMU_PASSTHROUGH_TOPDOWN)
    }

    /// Returns whether the guest writes the host's [LVTPC](crate::MsrGroups::lvtpc). If it takes that
    /// out of NMI mode, KVM ends the VM, and `KVM_RUN` fails with `EIO`.
    pub fn passes_lvtpc_through(&self) -> bool {
        self.has_flag(KVM_PMU_PASSTHROUGH_LVTPC)
    }

    pub(crate) fn has_flag(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Narrows the plan for a guest that is to be restored with the CPUID that it `saw`. One that had
    /// no fourth fixed counter must not gain it. Call this before [`configure_vm`](Self::configure_vm).
    pub fn narrow_to(&mut self, saw: &CpuId) {
        if self.has_topdown() && !cpuid::has_slots_counter(saw) {
            self.flags &= !KVM_PMU_PASSTHROUGH_TOPDOWN;
            if let Some(counters) = &mut self.counters {
                counters.fixed = cpuid::FIXED_WITH_SLOTS - 1;
            }
        }
    }

    /// With NMI passthrough, returns the host CPUs that allow it. Pin the vCPUs' threads to them. A
    /// vCPU runs safely on any other CPU, but there every PMI causes a VM exit.
    pub fn vcpu_cpus(&self) -> Option<&Cpus> {
        self.nmi_cpus.as_ref()
    }

    /// Tells the plan that the VM's `vcpus` are confined to `cpus`, which are those of
    /// [`vcpu_cpus`](Self::vcpu_cpus) that the process may use. If they are too few, the plan gets a
    /// [notice](Self::notice).
    pub fn note_placement(&mut self, vcpus: usize, cpus: &Cpus) {
        let count = cpus.iter().count();
        let Some(eligible) = self.nmi_cpus.as_ref().filter(|_| count < vcpus) else {
            return;
        };
        let plural = if count == 1 { "" } else { "s" };
        let widen = if eligible == cpus {
            String::new()
        } else {
            format!(" let this process use more of CPUs {eligible},")
        };
        let notice = format!(
            "NMI passthrough keeps vCPUs off the host CPUs that take external NMIs, so {vcpus} \
             vCPUs take turns on host CPU{plural} {cpus}; ask for at most {count} vCPU{plural},\
             {widen} or use PMU passthrough"
        );
        self.add_notice(&notice);
    }

    pub(crate) fn add_notice(&mut self, notice: &str) {
        self.notice = Some(match self.notice.take() {
            Some(earlier) => format!("{earlier}. Also, {notice}"),
            None => notice.to_owned(),
        });
    }

    /// Sets the VM's PMU mode and event filter. Call this before the first vCPU is created.
    pub fn configure_vm(&self, vm: &VmFd) -> Result<(), Error> {
        if self.flags != 0 {
            PassthroughConfig::new(self.flags)
                .set(vm)
                .map_err(|error| self.explain_rejection(error))?;
        } else if self.backend == Backend::None {
            uapi::disable_pmu(vm).map_err(Error::kvm("disable the VM's PMU"))?;
        }
        if let Some(filter) = &self.filter {
            filter.set(vm).map_err(Error::kvm("set the event filter"))?;
        }
        Ok(())
    }

    fn explain_rejection(&self, error: io::Error) -> Error {
        let has_selectors = self.has_flag(KVM_PMU_PASSTHROUGH_SELECTORS);
        if has_selectors && error.raw_os_error() == Some(libc::EOPNOTSUPP) {
            return Refusal::SelectorsWithSmt.into();
        }
        // Consent can be withdrawn, and CPUs can go offline, after a plan was made.
        match self.nmi_cpus.as_ref().map(|_| Facts::gather(true).judge()) {
            Some(verdict) if !verdict.is_fit() => Refusal::UnfitForNmis(verdict).into(),
            _ if self.passes_lvtpc_through() && error.raw_os_error() == Some(libc::EPERM) => {
                Refusal::LvtpcNotAllowed.into()
            }
            _ => Error::kvm("enable PMU passthrough")(error),
        }
    }

    /// Creates a vCPU. KVM reserves the PMU at this point, so this fails if perf events on the host
    /// conflict with the guest's. Create the VM's in-kernel interrupt controller first.
    pub fn create_vcpu(&self, vm: &VmFd, id: u64) -> Result<VcpuFd, Error> {
        let vcpu = vm.create_vcpu(id).map_err(|error| match error.errno() {
            libc::EBUSY if Watchdog::probe().holds_a_counter() => Refusal::NmiWatchdog.into(),
            libc::EBUSY => Refusal::HostEvents.into(),
            _ => Error::kvm("create a vCPU")(error),
        })?;
        if self.flags != 0 {
            let in_force = PassthroughConfig::get(vm)
                .map_err(Error::kvm("report the PMU passthrough configuration"))?;
            if self.flags & !in_force.flags != 0 {
                return Err(Error::Withdrawn);
            }
        }
        Ok(vcpu)
    }

    /// Edits KVM's supported CPUID so that it advertises only what works in this plan.
    pub fn configure_cpuid(&self, cpuid: &mut CpuId) {
        cpuid::hide_unsupported_features(cpuid);
        if self.backend == Backend::None {
            cpuid::hide_counters(cpuid);
        }
        if let Some(counters) = self.counters {
            cpuid::set_counters(cpuid, counters);
        }
        if self.nmi_cpus.is_some() {
            cpuid::hide_vmx(cpuid);
            cpuid::offer_kvm_feature(cpuid, FEATURE_UNKNOWN_NMI);
        }
        if self.has_flag(KVM_PMU_PASSTHROUGH_AUTO_UNMASK) {
            cpuid::offer_kvm_feature(cpuid, KVM_FEATURE_PMI_AUTO_UNMASK);
        }
        if self.lbr == Some(lbr::Kind::Architectural) {
            cpuid::hide_vmx(cpuid);
            cpuid::offer_arch_lbr(cpuid);
        }
    }

    /// Sets the PMU's feature MSRs. Call this after `KVM_SET_CPUID2` and before the vCPU runs.
    pub fn configure_vcpu(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        if self.backend == Backend::None {
            return Ok(());
        }
        let cpuid = vcpu
            .get_cpuid2(KVM_MAX_CPUID_ENTRIES)
            .map_err(Error::kvm("report a vCPU's CPUID"))?;
        let mut wanted = 0;
        if self.lbr.is_some() {
            wanted |= LBR_FORMAT;
        }
        if cpuid::has_slots_counter(&cpuid) {
            wanted |= METRICS;
        }
        let mut capabilities = 0;
        if cpuid::has_perf_capabilities(&cpuid) {
            capabilities = perf_capabilities::restrict(vcpu, wanted)
                .map_err(Error::kvm("set IA32_PERF_CAPABILITIES"))?;
        }
        if self.lbr.is_some() && capabilities & LBR_FORMAT == 0 {
            return Err(Refusal::NoLbr(NoLbr::Hidden).into());
        }
        Ok(())
    }

    /// Applies the plan to a temporary VM, to find out whether it would succeed right now.
    pub fn dry_run(&self, kvm: &Kvm) -> Result<(), Error> {
        let vm = kvm.create_vm().map_err(Error::kvm("create a VM"))?;
        vm.create_irq_chip()
            .map_err(Error::kvm("create an interrupt controller"))?;
        self.configure_vm(&vm)?;
        let vcpu = self.create_vcpu(&vm, 0)?;
        self.open_meter(&vcpu).map(drop)
    }

    /// The earlier name of [`dry_run`](Self::dry_run).
    pub fn rehearse(&self, kvm: &Kvm) -> Result<(), Error> {
        self.dry_run(kvm)
    }
}
