//! The systems that are compared.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// Where a benchmark runs. Tables have their columns in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// The host itself
    BareMetal,
    /// A guest without a PMU
    NoPmu,
    /// A guest with KVM's emulated vPMU
    Emulated,
    /// A guest with upstream's mediated vPMU
    Mediated,
    /// A guest with --pmu-passthrough
    PmuPassthrough,
    /// A guest with --nmi-passthrough
    NmiPassthrough,
}

impl Mode {
    /// All that have a PMU.
    pub const WITH_PMU: &[Self] = &[
        Self::BareMetal,
        Self::Emulated,
        Self::Mediated,
        Self::PmuPassthrough,
        Self::NmiPassthrough,
    ];
    /// All but bare metal.
    pub const GUESTS: &[Self] = &[
        Self::NoPmu,
        Self::Emulated,
        Self::Mediated,
        Self::PmuPassthrough,
        Self::NmiPassthrough,
    ];

    /// The guests that have a PMU.
    pub const GUESTS_WITH_PMU: &[Self] = Self::WITH_PMU.split_at(1).1;
    /// Ours.
    pub const PASSTHROUGH: &[Self] = &[Self::PmuPassthrough, Self::NmiPassthrough];

    /// Whether other modes' costs are given as multiples of this one's.
    pub fn is_baseline(self) -> bool {
        self.flag().is_none()
    }

    /// The flag of `tallyvm run` without its dashes, which is also the name that `doctor` uses.
    pub fn flag(self) -> Option<&'static str> {
        match self {
            Self::BareMetal | Self::NoPmu => None,
            Self::Emulated | Self::Mediated => Some("pmu"),
            Self::PmuPassthrough => Some("pmu-passthrough"),
            Self::NmiPassthrough => Some("nmi-passthrough"),
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let value = self.to_possible_value().expect("no mode is hidden");
        formatter.pad(value.get_name())
    }
}
