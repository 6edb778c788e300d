//! The routes `/meter` and `GET /metrics`, which are tallyvm's own.

use serde::{Deserialize, Serialize};

use crate::Method::{Get, Put};
use crate::call::parse_body;
use crate::{Fault, Request};

/// The body of `PUT /meter`, and the config file's key `meter`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Meter {
    /// Whether the host counts the guest's instructions and cycles.
    pub enabled: bool,
}

/// A request about what the host counts of a guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MeterCall {
    /// Switches the meter on or off. This is allowed only before boot.
    Set(Meter),
    /// Reads the setting, and after boot the totals.
    Read,
    /// Reads all statistics in Prometheus' text format. This is allowed only after boot.
    Scrape,
}

impl MeterCall {
    /// Gives `None` if `request` is for another route, and so for [`Call`](crate::Call).
    pub fn parse(request: &Request) -> Option<Result<Self, Fault>> {
        let steps = Vec::from_iter(request.steps());
        match (request.method, &steps[..], &request.body[..]) {
            (Put, ["meter"], body) => Some(parse_body(body).map(Self::Set)),
            (Get, ["meter"], []) => Some(Ok(Self::Read)),
            (Get, ["metrics"], []) => Some(Ok(Self::Scrape)),
            _ => None,
        }
    }
}
