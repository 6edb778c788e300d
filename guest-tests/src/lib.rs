//! The harness for tests that need KVM or a PMU, and what those tests share.
//!
//! ```no_run
//! use std::process::Command;
//! use tallyvm_guest_tests::{Host, on_host};
//!
//! on_host(Host::patched(), || {
//!     let status = Command::new("tallyvm").args(["run", "--", "true"]).status();
//!     assert!(status.unwrap().success());
//! });
//! ```

mod harness;
pub mod images;
pub mod maze;
pub mod pmu;
mod shell;

pub use harness::{Host, Image, in_lab, on_host, until_host_panics};
pub use shell::{Ran, sh};
pub use tallyvm_lab::{Guest, NO_THROTTLING};
pub mod spin;
