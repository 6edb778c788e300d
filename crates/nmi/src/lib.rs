//! NMI passthrough: a guest's performance-monitoring interrupts (PMIs) reach it without a VM exit.
//!
//! In a guest with [`Policy::OnDemand`], a [`Guard`] marks the code whose PMIs skip the exit:
//!
//! ```
//! # fn profiled_work() {}
//! let guard = tallyvm_nmi::Guard::start();
//! if let Err(reason) = &guard {
//!     eprintln!("sampling at the usual cost: {reason}");
//! }
//! profiled_work();
//! drop(guard);
//! ```
//!
//! The `host` module judges whether a host is fit for NMI passthrough. It is behind the default
//! feature of that name, without which this crate is `no_std`.

#![cfg_attr(not(any(feature = "host", test)), no_std)]
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod counts;
mod cpuid;
mod guard;
#[cfg(feature = "host")]
pub mod host;
pub mod hypercall;
mod policy;

pub use counts::Counts;
pub use guard::{Guard, Unavailable};
pub use policy::Policy;
