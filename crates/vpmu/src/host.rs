//! What this host can offer, and the choice of a backend for a request.

use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_CAP_PMU_EVENT_MASKED_EVENTS, KVM_MAX_CPUID_ENTRIES,
};
use kvm_ioctls::Kvm;

use crate::catalogue::Catalogue;
use crate::evidence::Evidence;
use crate::kvm_filter::KvmFilter;
use crate::nmi::host::{Cpus, Facts, Verdict, Watchdog};
use crate::uapi::{
    self, KVM_PMU_PASSTHROUGH_AUTO_UNMASK, KVM_PMU_PASSTHROUGH_ENABLE, KVM_PMU_PASSTHROUGH_LBR,
    KVM_PMU_PASSTHROUGH_LVTPC, KVM_PMU_PASSTHROUGH_METER, KVM_PMU_PASSTHROUGH_NMI,
    KVM_PMU_PASSTHROUGH_NMI_ON_DEMAND, KVM_PMU_PASSTHROUGH_SUBSET, KVM_PMU_PASSTHROUGH_TOPDOWN,
};
use crate::{
    Backend, Counters, Filter, Mode, NoMeter, Plan, Policy, Presence, Refusal, Request, Series,
    Subset, cpuid, lbr, meter, tsx,
};

const MEDIATED_INSTEAD: &str = "this host kernel lacks the tallyvm patches, so PMU passthrough \
    uses KVM's mediated vPMU, which switches the counters on every exit";
const MEDIATED_ON_AMD: &str = "the tallyvm patches are for Intel hosts, so PMU passthrough uses \
    KVM's mediated vPMU, which switches the counters on every exit";
const WATCHDOG_HOLDS_A_COUNTER: &str = "the host's NMI watchdog holds a performance counter, so \
    one of the guest's may not count; free it with `sysctl kernel.nmi_watchdog=0`, or build the \
    kernel with CONFIG_HARDLOCKUP_DETECTOR_PREFER_BUDDY, whose watchdog needs none";

/// This host's support for guest PMUs, at the time of [`Host::probe`].
#[derive(Clone, Debug)]
pub struct Host {
    is_intel: bool,
    counters: Result<Counters, Refusal>,
    /// CPUID can describe any number of counters.
    has_any_subset: bool,
    has_mediated_pmu: bool,
    has_sysfs: bool,
    has_filter: bool,
    /// The `KVM_PMU_PASSTHROUGH_*` flags that KVM supports.
    flags: u32,
    lbr: lbr::Support,
    // These are gathered when first needed, since most starts do without.
    watchdog: OnceLock<Watchdog>,
    series: OnceLock<Evidence>,
    nmi: OnceLock<Facts>,
}

impl Host {
    /// Asks KVM, the CPU and the kernel's settings what they offer.
    pub fn probe(kvm: &Kvm) -> Self {
        let is_intel = __cpuid(0).ebx.to_le_bytes() == *b"Genu";
        let flags = uapi::supported_flags(kvm);
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).ok();
        let counters = supported
            .as_ref()
            .and_then(|cpuid| guest_counters(kvm, cpuid, is_intel));
        // No capability reports the mediated vPMU.
        let mediated = module_switch(vendor_module(is_intel), "enable_mediated_pmu");
        Self {
            is_intel,
            counters: counters.ok_or_else(why_no_counters),
            has_any_subset: is_intel || supported.as_ref().is_some_and(cpuid::has_amd_version_2),
            has_mediated_pmu: flags != 0 || mediated == Some(true),
            has_sysfs: mediated.is_some() || Path::new("/sys/module").exists(),
            has_filter: kvm.check_extension_raw(KVM_CAP_PMU_EVENT_MASKED_EVENTS.into()) > 0,
            flags,
            lbr: lbr::Support::probe(kvm, is_intel, flags),
            watchdog: OnceLock::new(),
            series: OnceLock::new(),
            nmi: OnceLock::new(),
        }
    }

    /// Returns the counters that a guest can get here in any mode, or `None` if guests can have no
    /// PMU. Passthrough may add a fixed counter for [top-down metrics](Plan::has_topdown).
    pub fn counters(&self) -> Option<Counters> {
        self.counters.as_ref().ok().copied()
    }

    /// Returns the CPUs on which this host can offer NMI passthrough, or why it cannot.
    pub fn nmi_verdict(&self) -> Verdict {
        let gather = || {
            let mut facts = Facts::gather(self.flags & KVM_PMU_PASSTHROUGH_NMI != 0);
            // Where nothing shows which watchdog it is, KVM knows whether it holds a counter.
            facts.has_watchdog = facts.has_watchdog && !self.hands_the_pmu_over();
            facts
        };
        self.nmi.get_or_init(gather).judge()
    }

    /// Returns whether the running kernel was built with `series`. The first call makes a temporary
    /// VM.
    pub fn series(&self, series: Series) -> Presence {
        let gather = || Kvm::new().map(|kvm| Evidence::gather(&kvm));
        let evidence = self.series.get_or_init(|| gather().unwrap_or_default());
        evidence.presence(series)
    }

    fn hands_the_pmu_over(&self) -> bool {
        let works = |plan: Plan| Kvm::new().is_ok_and(|kvm| plan.dry_run(&kvm).is_ok());
        self.plan(&Request::new(Mode::Passthrough)).is_ok_and(works)
    }

    /// Decides how to meet `request`.
    ///
    /// A plan can still fail when it is applied, because of perf events on the host or because of
    /// hyperthreading. [`Plan::dry_run`] finds that out in advance.
    pub fn plan(&self, request: &Request) -> Result<Plan, Refusal> {
        request.check()?;
        let counters = match request.mode {
            Mode::Off => None,
            _ => self.counters_for(request)?,
        };
        let (backend, notice) = self.backend(self.mode_for(request))?;
        let nmi_cpus = self.nmi_cpus(request.mode)?;
        let mut lbr = None;
        if request.lbr {
            let series = || self.series(Series::Lbr);
            lbr = Some(self.lbr.check(backend, series).map_err(Refusal::NoLbr)?);
        }
        let mut flags = match backend {
            Backend::Passthrough => self.passthrough_flags(request, counters)?,
            _ if request.msrs.is_some() => return Err(Refusal::MsrsWithoutPatches),
            _ => 0,
        };
        if request.meter {
            flags |= self.meter_flags(backend)?;
        }
        let filter = request.filter.as_ref().map(|filter| self.filter(filter));
        let mut plan = Plan {
            backend,
            notice: notice.map(String::from),
            flags,
            nmi_cpus,
            counters,
            filter: filter.transpose()?,
            lbr,
            is_metered: request.meter,
        };
        if backend != Backend::None
            && let Some(counters) = counters.or(self.counters())
            && let Some(notice) = tsx::notice(backend, counters)
        {
            plan.add_notice(notice);
        }
        Ok(plan)
    }

    /// The guest's counters, unless they are those in KVM's supported CPUID.
    fn counters_for(&self, request: &Request) -> Result<Option<Counters>, Refusal> {
        let all = self.counters.clone()?;
        let mut most = all;
        if request.mode != Mode::Kvm && self.flags & KVM_PMU_PASSTHROUGH_TOPDOWN != 0 {
            most.fixed = cpuid::FIXED_WITH_SLOTS;
        }
        if request.meter {
            most.general = most.general.saturating_sub(meter::COUNTERS);
            let is_describable = self.has_any_subset || most.general == cpuid::AMD_LEGACY_COUNTERS;
            if most.general < 2 || !is_describable {
                return Err(Refusal::NoMeter(NoMeter::TooFewCounters));
            }
        }
        let subset = request.counters.of(most, self.has_any_subset)?;
        Ok(subset.or((most != all).then_some(most)))
    }

    fn has_meter(&self) -> bool {
        self.flags & KVM_PMU_PASSTHROUGH_METER != 0
    }

    /// KVM's meter comes only with passthrough, which a guest cannot tell from the mediated vPMU.
    fn mode_for(&self, request: &Request) -> Mode {
        match request.mode {
            Mode::Kvm if request.meter && self.has_meter() => Mode::Passthrough,
            mode => mode,
        }
    }

    /// There are none if perf is to be the meter.
    fn meter_flags(&self, backend: Backend) -> Result<u32, Refusal> {
        if !self.has_meter() {
            return match backend {
                Backend::None | Backend::Emulated => Ok(0),
                _ => Err(Refusal::NoMeter(NoMeter::Mediated)),
            };
        }
        let is_unreliable = |all| tsx::notice(Backend::Passthrough, all).is_some();
        if self.counters().is_some_and(is_unreliable) {
            return Err(Refusal::NoMeter(NoMeter::Tsx));
        }
        Ok(KVM_PMU_PASSTHROUGH_ENABLE | KVM_PMU_PASSTHROUGH_METER)
    }

    fn backend(&self, mode: Mode) -> Result<(Backend, Option<&'static str>), Refusal> {
        let has_passthrough = self.flags & KVM_PMU_PASSTHROUGH_ENABLE != 0;
        Ok(match mode {
            Mode::Off => (Backend::None, None),
            Mode::Kvm if self.has_mediated_pmu => (Backend::Mediated, None),
            Mode::Kvm => {
                let is_held = self.watchdog.get_or_init(Watchdog::probe).holds_a_counter();
                (
                    Backend::Emulated,
                    is_held.then_some(WATCHDOG_HOLDS_A_COUNTER),
                )
            }
            Mode::Passthrough if has_passthrough => (Backend::Passthrough, None),
            Mode::Passthrough if !self.has_mediated_pmu && !self.has_sysfs => {
                let module = vendor_module(self.is_intel);
                return Err(Refusal::NoSysfs { module });
            }
            Mode::Passthrough if !self.has_mediated_pmu => {
                let module = vendor_module(self.is_intel);
                return Err(Refusal::NoPassthrough { module });
            }
            Mode::Passthrough if self.is_intel => (Backend::Mediated, Some(MEDIATED_INSTEAD)),
            Mode::Passthrough => (Backend::Mediated, Some(MEDIATED_ON_AMD)),
            // Nothing stands in for this mode: its users count on the exits that it saves.
            Mode::NmiPassthrough(_) => (Backend::Passthrough, None),
        })
    }

    fn nmi_cpus(&self, mode: Mode) -> Result<Option<Cpus>, Refusal> {
        let Mode::NmiPassthrough(_) = mode else {
            return Ok(None);
        };
        match self.nmi_verdict() {
            verdict if verdict.is_fit() => Ok(Some(verdict.cpus().clone())),
            verdict => Err(Refusal::UnfitForNmis(verdict)),
        }
    }

    fn check_lvtpc(&self) -> Result<(), Refusal> {
        if self.flags & KVM_PMU_PASSTHROUGH_LVTPC == 0 {
            return Err(match self.series(Series::Lvtpc) {
                Presence::Present => Refusal::LvtpcWithoutX2apic,
                _ => Refusal::MissingSeries(Series::Lvtpc),
            });
        }
        match module_switch("kvm", "allow_lvtpc_passthrough") {
            Some(false) => Err(Refusal::LvtpcNotAllowed),
            _ => Ok(()),
        }
    }

    fn passthrough_flags(
        &self,
        request: &Request,
        counters: Option<Counters>,
    ) -> Result<u32, Refusal> {
        let groups = request.msrs.unwrap_or_default();
        if groups.lvtpc {
            self.check_lvtpc()?;
        }
        let groups = groups.flags();
        if groups & !self.flags != 0 {
            return Err(Refusal::MissingSeries(Series::MsrGroups));
        }
        let mut flags = KVM_PMU_PASSTHROUGH_ENABLE | groups;
        if let Mode::NmiPassthrough(policy) = request.mode {
            flags |= KVM_PMU_PASSTHROUGH_NMI;
            if policy == Policy::OnDemand {
                flags |= KVM_PMU_PASSTHROUGH_NMI_ON_DEMAND;
            }
        } else {
            flags |= self.flags & KVM_PMU_PASSTHROUGH_AUTO_UNMASK;
        }
        if counters.is_some_and(|counters| counters.fixed == cpuid::FIXED_WITH_SLOTS) {
            flags |= KVM_PMU_PASSTHROUGH_TOPDOWN;
        }
        if request.lbr {
            flags |= KVM_PMU_PASSTHROUGH_LBR;
        }
        if request.counters != Subset::default() {
            flags |= KVM_PMU_PASSTHROUGH_SUBSET;
        }
        if flags & !self.flags != 0 {
            return Err(Refusal::OldPatches);
        }
        // Even all that KVM offers can be a subset of the hardware's counters.
        Ok(flags | self.flags & KVM_PMU_PASSTHROUGH_SUBSET)
    }

    fn filter(&self, filter: &Filter) -> Result<KvmFilter, Refusal> {
        if !self.has_filter {
            return Err(Refusal::NoFilter);
        }
        KvmFilter::new(filter, &Catalogue::of_host(self.is_intel))
    }
}

fn vendor_module(is_intel: bool) -> &'static str {
    if is_intel { "kvm_intel" } else { "kvm_amd" }
}

fn guest_counters(kvm: &Kvm, supported: &CpuId, is_intel: bool) -> Option<Counters> {
    if is_intel {
        return cpuid::intel_counters(supported);
    }
    // AMD's four oldest counters have no CPUID bit, so ask KVM whether it has a PMU at all.
    let has_pmu = kvm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0;
    has_pmu.then(|| cpuid::amd_counters(supported))
}

fn why_no_counters() -> Refusal {
    let features = __cpuid_count(cpuid::EXTENDED_FEATURES, 0);
    let is_hybrid = features.edx & cpuid::EXTENDED_FEATURES_EDX_HYBRID != 0;
    // KVM clears `enable_pmu` by itself on a host without a PMU, so that alone proves nothing.
    let host_has_pmu = Path::new("/sys/bus/event_source/devices/cpu").exists();
    refusal_without_counters(is_hybrid, host_has_pmu, module_switch("kvm", "enable_pmu"))
}

fn refusal_without_counters(
    is_hybrid: bool,
    host_has_pmu: bool,
    enable_pmu: Option<bool>,
) -> Refusal {
    match (is_hybrid, host_has_pmu, enable_pmu) {
        (true, ..) => Refusal::HybridCpu,
        (false, true, Some(false)) => Refusal::DisabledInKvm,
        _ => Refusal::NoPmu,
    }
}

fn module_switch(module: &str, parameter: &str) -> Option<bool> {
    let value = fs::read_to_string(format!("/sys/module/{module}/parameters/{parameter}")).ok()?;
    Some(value.trim() == "Y")
}

#[cfg(test)]
mod tests;
