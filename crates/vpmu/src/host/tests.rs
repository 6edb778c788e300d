//! The hosts that the lab cannot simulate; guest-tests covers the others for real.

use super::*;
use crate::NoLbr;

fn amd_host(has_mediated_pmu: bool) -> Host {
    Host {
        is_intel: false,
        counters: Ok(Counters {
            general: 6,
            fixed: 0,
        }),
        has_any_subset: false,
        has_mediated_pmu,
        has_sysfs: true,
        has_filter: true,
        flags: 0,
        lbr: lbr::Support::NotIntel,
        watchdog: Watchdog::Off.into(),
        series: Evidence::default().into(),
        nmi: Facts::default().into(),
    }
}

#[test]
fn passthrough_on_amd_uses_the_mediated_pmu_and_says_so() {
    let plan = amd_host(true).plan(&Request::new(Mode::Passthrough));
    let plan = plan.unwrap();
    assert_eq!(plan.backend(), Backend::Mediated);
    assert_eq!(plan.notice(), Some(MEDIATED_ON_AMD));
}

#[test]
fn nothing_stands_in_for_nmi_passthrough_on_amd() {
    for policy in [Policy::Always, Policy::OnDemand] {
        let refusal = amd_host(true).plan(&Request::new(Mode::NmiPassthrough(policy)));
        let message = refusal.unwrap_err().to_string();
        assert!(message.ends_with("use an Intel host, or PMU passthrough"));
    }
}

#[test]
fn a_refusal_on_amd_names_its_own_module() {
    let refusal = amd_host(false).plan(&Request::new(Mode::Passthrough));
    let message = refusal.unwrap_err().to_string();
    assert!(message.contains("kvm_amd.enable_mediated_pmu=1"));
}

#[test]
fn without_sysfs_only_the_patches_can_give_passthrough() {
    let mut host = Host {
        has_sysfs: false,
        ..amd_host(false)
    };
    let request = Request::new(Mode::Passthrough);
    let message = host.plan(&request).unwrap_err().to_string();
    assert!(message.contains("mount /sys/module/kvm_amd/parameters"));
    host.flags = KVM_PMU_PASSTHROUGH_ENABLE;
    assert_eq!(host.plan(&request).unwrap().backend(), Backend::Passthrough);
}

#[test]
fn amd_is_refused_what_it_cannot_give() {
    let refusal = |change: fn(&mut Request)| {
        let mut request = Request::new(Mode::Passthrough);
        change(&mut request);
        amd_host(true).plan(&request).err()
    };
    let no_lbr = Refusal::NoLbr(NoLbr::NotIntel);
    assert_eq!(refusal(|it| it.lbr = true), Some(no_lbr));
    let msrs = refusal(|it| it.msrs = Some(Default::default()));
    assert_eq!(msrs, Some(Refusal::MsrsWithoutPatches));
    let two = refusal(|it| it.counters.general = Some(2));
    assert_eq!(two, Some(Refusal::SubsetOnOldAmd));
    assert_eq!(refusal(|it| it.counters.general = Some(4)), None);
    let fixed = refusal(|it| it.counters.fixed = Some(1));
    assert!(matches!(fixed, Some(Refusal::TooManyCounters(_))));
}

/// A host with the series `core`, whose vCPUs also have this statistic.
fn core_host(statistic: &str) -> Host {
    let flags = KVM_PMU_PASSTHROUGH_ENABLE | KVM_PMU_PASSTHROUGH_SUBSET;
    let statistics = Some(vec![statistic.into()]);
    Host {
        is_intel: true,
        flags,
        lbr: lbr::Support::NotPassedThrough,
        series: Evidence {
            flags,
            statistics,
            has_watch: false,
        }
        .into(),
        ..amd_host(true)
    }
}

#[test]
fn a_missing_series_is_told_from_a_processor_that_cannot_use_it() {
    for mode in [Mode::Kvm, Mode::Passthrough] {
        let mut request = Request::new(mode);
        request.lbr = true;
        let refusal = |statistic| core_host(statistic).plan(&request).unwrap_err();
        assert_eq!(refusal("pmu_loads"), Refusal::NoLbr(NoLbr::MissingSeries));
        assert_eq!(
            refusal("lbr_loads"),
            Refusal::NoLbr(NoLbr::UnsuitableProcessor)
        );
    }
}

#[test]
fn only_the_default_msr_groups_do_without_their_series() {
    let refusal = |groups: &str| {
        let mut request = Request::new(Mode::Passthrough);
        request.msrs = Some(groups.parse().unwrap());
        core_host("pmu_loads").plan(&request).err()
    };
    assert_eq!(refusal("counters,globals"), None);
    for groups in ["none", "globals", "counters,globals,selectors"] {
        assert_eq!(
            refusal(groups),
            Some(Refusal::MissingSeries(Series::MsrGroups))
        );
    }
}

#[test]
fn only_a_watchdog_that_may_hold_a_counter_gets_a_notice() {
    for (watchdog, has_notice) in [
        (Watchdog::Off, false),
        (Watchdog::Buddy, false),
        (Watchdog::Hidden, false),
        (Watchdog::Unidentified, true),
        (Watchdog::Perf, true),
    ] {
        let host = Host {
            watchdog: watchdog.into(),
            ..amd_host(false)
        };
        let plan = host.plan(&Request::new(Mode::Kvm)).unwrap();
        assert_eq!(plan.notice().is_some(), has_notice, "{watchdog:?}");
    }
}

#[test]
fn a_hybrid_cpu_is_refused_by_name_but_boots_without_a_pmu() {
    let host = Host {
        is_intel: true,
        counters: Err(refusal_without_counters(true, false, Some(false))),
        ..amd_host(false)
    };
    for mode in [Mode::Kvm, Mode::Passthrough] {
        let refusal = host.plan(&Request::new(mode)).unwrap_err();
        assert!(refusal.to_string().contains("hybrid cores"));
    }
    let plan = host.plan(&Request::default()).unwrap();
    assert_eq!(plan.backend(), Backend::None);
}

#[test]
fn the_lvtpc_needs_nmi_passthrough_its_series_and_an_x2apic() {
    let mut request = Request::new(Mode::Passthrough);
    request.msrs = Some("counters,globals,lvtpc".parse().unwrap());
    assert_eq!(request.check(), Err(Refusal::LvtpcWithoutNmis));
    let refusal = |statistic| core_host(statistic).check_lvtpc().unwrap_err();
    assert_eq!(refusal("nmi_skids"), Refusal::MissingSeries(Series::Lvtpc));
    assert_eq!(refusal("nmi_bad_lvtpcs"), Refusal::LvtpcWithoutX2apic);
}
