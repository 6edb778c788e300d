//! NMI passthrough lets a KVM guest take its performance-monitoring interrupts (PMIs) without a VM
//! exit, which makes sampling cheaper. x86 Linux delivers PMIs as non-maskable interrupts (NMIs),
//! hence the name.
//!
//! If the VM was started with [`Policy::OnDemand`], a program in the guest holds a [`Guard`] around
//! the code that it profiles:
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
//! The `host` module checks whether a host can offer NMI passthrough. It needs the default feature
//! `host`. Without that feature this crate is `no_std`.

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
