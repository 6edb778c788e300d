//! The PMU that a VMM asks for.

use crate::{Filter, MsrGroups, NoLbr, Policy, Refusal, Subset};

/// How a guest gets its performance counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub enum Mode {
    /// The guest has no PMU.
    #[default]
    Off,
    /// The guest gets KVM's standard virtual PMU, which needs no patches. It is emulated, or
    /// mediated if the host has enabled that: see [`Backend`](crate::Backend).
    Kvm,
    /// The guest accesses the hardware counters without VM exits. A host without the tallyvm
    /// patches falls back to KVM's mediated vPMU, if that is enabled.
    Passthrough,
    /// Like [`Passthrough`](Self::Passthrough), and the counters' overflow interrupts (PMIs) also
    /// reach the guest without VM exits. There is no fallback. Use it only for trusted guests.
    NmiPassthrough(Policy),
}

/// The PMU that a VM should have. The default is none.
///
/// ```
/// use tallyvm_vpmu::{Filter, Mode, Request};
///
/// let mut request = Request::new(Mode::Passthrough);
/// request.counters = "gp=2,fixed=1".parse()?;
/// request.filter = Some(Filter::Deny(vec!["cache-misses".parse()?]));
/// request.lbr = true;
/// request.check()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub struct Request {
    /// How the guest gets its counters.
    pub mode: Mode,
    /// How many counters the guest sees.
    pub counters: Subset,
    /// Which of the PMU's registers the guest accesses without VM exits. Only the passthrough modes
    /// allow a choice, and for them `None` means [`MsrGroups::default`].
    pub msrs: Option<MsrGroups>,
    /// Which events the guest may count. `None` allows them all.
    pub filter: Option<Filter>,
    /// Whether the guest gets last branch records.
    pub lbr: bool,
    /// Whether the host counts the guest's instructions and cycles, out of its reach. See
    /// [`Plan::open_meter`](crate::Plan::open_meter). A guest with a PMU gets two general counters
    /// fewer.
    #[cfg_attr(feature = "serde", serde(default))]
    pub meter: bool,
}

impl Request {
    /// Asks for all the counters that the host can give in `mode`.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            ..Self::default()
        }
    }

    /// Checks for settings that no host could provide. This does not need KVM.
    /// [`Host::plan`](crate::Host::plan) makes the same check.
    pub fn check(&self) -> Result<(), Refusal> {
        let has_selectors = self.msrs.is_some_and(|msrs| msrs.selectors);
        let has_lvtpc = self.msrs.is_some_and(|msrs| msrs.lvtpc);
        let has_settings = self.counters != Subset::default() || self.filter.is_some() || self.lbr;
        Err(match self.mode {
            Mode::Off | Mode::Kvm | Mode::Passthrough if has_lvtpc => Refusal::LvtpcWithoutNmis,
            Mode::Off | Mode::Kvm if self.msrs.is_some() => Refusal::MsrsWithoutPassthrough,
            Mode::Off if has_settings => Refusal::SettingsWithoutPmu,
            _ if has_selectors && self.filter.is_some() => Refusal::SelectorsWithFilter,
            _ if matches!(self.counters.general, Some(0 | 1)) => Refusal::TooFewCounters,
            _ if self.counters.fixed == Some(0) && self.lbr => {
                Refusal::NoLbr(NoLbr::NoFixedCounter)
            }
            _ => return Ok(()),
        })
    }
}
