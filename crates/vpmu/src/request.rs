//! What a VM's owner asks for.

use crate::{Filter, MsrGroups, NoLbr, Policy, Refusal, Subset};

/// How a guest gets its performance counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub enum Mode {
    /// No PMU at all, at no cost.
    #[default]
    Off,
    /// KVM's own vPMU: emulated, or mediated if the host has that switched on.
    Kvm,
    /// Counter MSRs without exits, switched only when the vCPU leaves the CPU.
    Passthrough,
    /// [`Passthrough`](Self::Passthrough), and PMIs without an exit. For trusted guests only.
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
    /// Which MSRs skip exits. Without a choice, passthrough uses [`MsrGroups::default`].
    pub msrs: Option<MsrGroups>,
    /// Which events count.
    pub filter: Option<Filter>,
    /// Whether the guest gets last branch records.
    pub lbr: bool,
}

impl Request {
    /// Asks for all the counters that the host can give in `mode`.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            ..Self::default()
        }
    }

    /// Refuses what no host could meet. This needs no KVM, and
    /// [`Host::plan`](crate::Host::plan) does it too.
    pub fn check(&self) -> Result<(), Refusal> {
        let has_selectors = self.msrs.is_some_and(|msrs| msrs.selectors);
        Err(match self.mode {
            Mode::Off | Mode::Kvm if self.msrs.is_some() => Refusal::MsrsWithoutPassthrough,
            Mode::Off if *self != Self::default() => Refusal::SettingsWithoutPmu,
            _ if has_selectors && self.filter.is_some() => Refusal::SelectorsWithFilter,
            _ if matches!(self.counters.general, Some(0 | 1)) => Refusal::TooFewCounters,
            _ if self.counters.fixed == Some(0) && self.lbr => {
                Refusal::NoLbr(NoLbr::NoFixedCounter)
            }
            _ => return Ok(()),
        })
    }
}
