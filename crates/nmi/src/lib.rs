//! NMI passthrough: a guest's performance-monitoring interrupts (PMIs) reach it without a VM exit.

#![no_std]
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod counts;
pub mod hypercall;
mod policy;

pub use counts::Counts;
pub use policy::Policy;
