//! Firecracker's wire formats: an HTTP server, parsers for its requests and its config file, and
//! writers for its log and metrics. Nothing here runs a VM.
//!
//! This crate exists for the `tallyvm` command, and changes with it.

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod call;
mod config_file;
mod fault;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod json;
mod level;
pub mod log;
mod metrics;
pub mod model;
mod observer;
mod own;
#[cfg(test)]
mod properties;
mod server;
mod settings;
mod sink;

pub use call::{Call, Query, Update};
pub use config_file::ConfigFile;
/// The earlier name of [`Unsupported`].
pub use fault::Unsupported as Lack;
pub use fault::{At, Fault, Unsupported};
pub use http::{Method, Reply, Request};
pub use json::decode;
pub use metrics::{Metrics, Totals};
pub use observer::{Observer, ObserverCall};
pub use own::{EmulatorFilter, FilterMode, Meter, OwnCall, OwnSettings, SpinBoost};
pub use server::{Answer, Server};
pub use settings::{Setting, Settings};
pub use sink::open_output;

/// The version of Firecracker whose interface this is.
pub const FIRECRACKER_VERSION: &str = "1.17.0-dev";
