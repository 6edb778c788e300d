//! Pulls from a registry, by the OCI distribution protocol.

mod challenge;
mod client;
mod http;
mod login;

pub use client::Registry;
