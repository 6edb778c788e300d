//! The routes that are tallyvm's own, apart from `/pmu` and `/observer`.

use serde::{Deserialize, Serialize};

use crate::Method::{Get, Put};
use crate::json::parse_body;
use crate::{Fault, Request};

/// The body of `PUT /meter`, and the config file's key `meter`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Meter {
    /// Whether the host counts the guest's instructions and cycles.
    pub enabled: bool,
}

/// The body of `PUT /spin-boost`, and the config file's key `spin-boost`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
#[allow(missing_docs, reason = "each is a word of the flag --spin-boost")]
pub struct SpinBoost {
    pub ipi: bool,
    pub relaxed: bool,
    pub deboost: bool,
}

/// The body of `PUT /emulator-filter`, and the config file's key `emulator-filter`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct EmulatorFilter {
    /// What becomes of an instruction that does not belong in its context.
    pub mode: FilterMode,
}

/// The values of the flag `--emulator-filter`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "the flag explains them")]
pub enum FilterMode {
    #[default]
    Off,
    Count,
    Enforce,
}

/// As JSON they are keys of a config file, of which those that are off are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its key")]
pub struct OwnSettings {
    #[serde(skip_serializing_if = "is_default")]
    pub emulator_filter: EmulatorFilter,
    #[serde(skip_serializing_if = "is_default")]
    pub meter: Meter,
    #[serde(skip_serializing_if = "is_default")]
    pub spin_boost: SpinBoost,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A request for one of these routes. Those that set something are allowed only before boot.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each is named for its route")]
pub enum OwnCall {
    GetEmulatorFilter,
    GetMeter,
    GetMetrics,
    GetSpinBoost,
    SetEmulatorFilter(EmulatorFilter),
    SetMeter(Meter),
    SetSpinBoost(SpinBoost),
}

impl OwnCall {
    /// Gives `None` if `request` is for another route, and so for [`Call`](crate::Call).
    pub fn parse(request: &Request) -> Option<Result<Self, Fault>> {
        let steps = Vec::from_iter(request.steps());
        Some(match (request.method, &steps[..], &request.body[..]) {
            (Get, ["emulator-filter"], []) => Ok(Self::GetEmulatorFilter),
            (Get, ["meter"], []) => Ok(Self::GetMeter),
            (Get, ["metrics"], []) => Ok(Self::GetMetrics),
            (Get, ["spin-boost"], []) => Ok(Self::GetSpinBoost),
            (Put, ["emulator-filter"], body) => parse_body(body).map(Self::SetEmulatorFilter),
            (Put, ["meter"], body) => parse_body(body).map(Self::SetMeter),
            (Put, ["spin-boost"], body) => parse_body(body).map(Self::SetSpinBoost),
            _ => return None,
        })
    }
}
