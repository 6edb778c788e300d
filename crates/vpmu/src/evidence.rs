//! Tells which series of the tallyvm patches the running kernel has.

use kvm_ioctls::Kvm;

use crate::uapi::{self, KVM_PMU_PASSTHROUGH_TRAP_COUNTERS};
use crate::{Presence, Series};

/// What a kernel shows of its series. Its flags depend on the processor and on KVM's parameters, but
/// the names of its statistics do not.
#[derive(Clone, Debug, Default)]
pub(crate) struct Evidence {
    pub flags: u32,
    /// The names of a vCPU's statistics, if they could be read.
    pub statistics: Option<Vec<String>>,
    /// Whether KVM has the capability of the series `watch`, which has no statistic.
    pub has_watch: bool,
}

impl Evidence {
    pub fn gather(kvm: &Kvm) -> Self {
        Self {
            flags: uapi::supported_flags(kvm),
            statistics: crate::statistics::names(kvm),
            has_watch: kvm.check_extension_raw(uapi::KVM_CAP_X86_WATCH.into()) > 0,
        }
    }

    pub fn presence(&self, series: Series) -> Presence {
        match series {
            Series::Core if self.flags != 0 => Presence::Present,
            Series::Core => self.statistic("pmu_loads"),
            Series::MsrGroups if self.flags & KVM_PMU_PASSTHROUGH_TRAP_COUNTERS != 0 => {
                Presence::Present
            }
            // It has no statistic, and without the mediated vPMU no series shows its flags.
            Series::MsrGroups
                if self.flags == 0 && self.presence(Series::Core) != Presence::Absent =>
            {
                Presence::Unknown
            }
            Series::MsrGroups => Presence::Absent,
            Series::LazyArming => self.statistic("pmu_arms"),
            Series::Lbr => self.statistic("lbr_loads"),
            Series::Nmi => self.statistic("nmi_skids"),
            Series::Shortcut | Series::NmiShortcut if self.may_be_undivided() => Presence::Unknown,
            Series::Shortcut => self.statistic("pmu_shortcuts"),
            Series::NmiShortcut => self.statistic("nmi_shortcuts"),
            Series::AutoUnmask => self.statistic("pmu_auto_unmasks"),
            Series::Lvtpc => self.statistic("nmi_bad_lvtpcs"),
            Series::Topdown => self.statistic("pmu_topdown_loads"),
            Series::ArchLbr => self.statistic("lbr_freezes"),
            Series::FastSelectors => self.statistic("pmu_fast_selectors"),
            Series::Meter => self.statistic(crate::meter::INSTRUCTIONS),
            Series::Watch if self.has_watch => Presence::Present,
            Series::Watch => Presence::Absent,
            Series::SpinBoost => self.statistic("spin_yields"),
            Series::EmulatorFilter => self.statistic("emulator_refusals"),
        }
    }

    /// Before they were divided into series, the patches had both shortcuts but no statistic of
    /// either. Such a kernel looks like one that has every series but those two.
    fn may_be_undivided(&self) -> bool {
        let others = [
            Series::MsrGroups,
            Series::LazyArming,
            Series::Lbr,
            Series::Nmi,
        ];
        let lacks = |name| self.statistic(name) == Presence::Absent;
        lacks("pmu_shortcuts")
            && lacks("nmi_shortcuts")
            && !others
                .map(|it| self.presence(it))
                .contains(&Presence::Absent)
    }

    fn statistic(&self, name: &str) -> Presence {
        match &self.statistics {
            Some(names) if names.iter().any(|it| it == name) => Presence::Present,
            Some(_) => Presence::Absent,
            None => Presence::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORE: u32 = uapi::KVM_PMU_PASSTHROUGH_ENABLE | uapi::KVM_PMU_PASSTHROUGH_SUBSET;
    const UNDIVIDED: &str = "exits pmu_loads pmu_arms lbr_loads nmi_skids";

    /// A letter for each series, in the order of [`Series::ALL`].
    fn judge(flags: u32, statistics: Option<&str>) -> String {
        let statistics = statistics.map(|names| names.split(' ').map(String::from).collect());
        let evidence = Evidence {
            flags,
            statistics,
            has_watch: false,
        };
        let letter = |&series| match evidence.presence(series) {
            Presence::Present => 'y',
            Presence::Absent => 'n',
            Presence::Unknown => '?',
        };
        Series::ALL.iter().map(letter).collect()
    }

    #[test]
    fn each_series_shows_by_its_own_sign() {
        assert_eq!(judge(0, Some("exits")), "nnnnnnnnnnnnnnnn");
        assert_eq!(judge(0x79, Some("pmu_loads")), "yynnnnnnnnnnnnnn");
        for (statistic, expected) in [
            ("pmu_loads", "ynnnnnnnnnnnnnnn"),
            ("pmu_arms", "ynynnnnnnnnnnnnn"),
            ("lbr_loads", "ynnynnnnnnnnnnnn"),
            ("pmu_shortcuts", "ynnnynnnnnnnnnnn"),
            ("nmi_skids", "ynnnnynnnnnnnnnn"),
            ("pmu_auto_unmasks", "ynnnnnnynnnnnnnn"),
            ("nmi_bad_lvtpcs", "ynnnnnnnynnnnnnn"),
            ("pmu_topdown_loads", "ynnnnnnnnynnnnnn"),
            ("lbr_freezes", "ynnnnnnnnnynnnnn"),
            ("pmu_fast_selectors", "ynnnnnnnnnnynnnn"),
            ("metered_instructions", "ynnnnnnnnnnnynnn"),
            ("spin_yields", "ynnnnnnnnnnnnnyn"),
            ("emulator_refusals", "ynnnnnnnnnnnnnny"),
        ] {
            assert_eq!(judge(CORE, Some(statistic)), expected);
        }
        let all = format!("{UNDIVIDED} pmu_shortcuts nmi_shortcuts");
        assert_eq!(judge(0xff, Some(&all)), "yyyyyyynnnnnnnnn");
    }

    #[test]
    fn nothing_is_claimed_that_the_kernel_does_not_show() {
        assert_eq!(judge(0xff, Some(UNDIVIDED)), "yyyy?y?nnnnnnnnn");
        assert_eq!(judge(0, Some(UNDIVIDED)), "y?yy?y?nnnnnnnnn");
        assert_eq!(judge(0, Some("pmu_loads")), "y?nnnnnnnnnnnnnn");
        assert_eq!(judge(CORE, None), "yn???????????n??");
        let one_shortcut = format!("{UNDIVIDED} pmu_shortcuts");
        assert_eq!(judge(0xff, Some(&one_shortcut)), "yyyyyynnnnnnnnnn");
    }
}
