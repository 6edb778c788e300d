//! The routes under `/observer`, which are tallyvm's own.

use serde::{Deserialize, Serialize};

use crate::Method::{Delete, Get, Put};
use crate::json::parse_body;
use crate::{Fault, Request};

/// The body of `PUT /observer`, and the config file's key `observer`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
#[non_exhaustive]
pub struct Observer {
    /// Whether to trace system calls, besides taking samples.
    pub syscalls: bool,
}

/// A request about observing the guest from outside. Only `Read` needs a VM that has booted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ObserverCall {
    /// Starts afresh, now or at boot.
    Attach(Observer),
    /// Stops.
    Detach,
    /// Reads the findings.
    Read,
}

impl ObserverCall {
    /// Gives `None` if `request` is for another route, and so for [`Call`](crate::Call).
    pub fn parse(request: &Request) -> Option<Result<Self, Fault>> {
        if !request.steps().eq(["observer"]) {
            return None;
        }
        match (request.method, &request.body[..]) {
            (Put, body) => Some(parse_body(body).map(Self::Attach)),
            (Delete, []) => Some(Ok(Self::Detach)),
            (Get, []) => Some(Ok(Self::Read)),
            _ => None,
        }
    }
}
