//! Gives a KVM guest its performance counters: emulated, mediated or passed through.
//!
//! Any VMM built on `kvm-ioctls` can use this crate. [`Host::plan`] turns a [`Request`] into a
//! [`Plan`], or into a [`Refusal`] that names the cause and the remedy. The plan then has one step
//! for each stage of building a VM:
//!
//! ```no_run
//! use kvm_ioctls::Kvm;
//! use tallyvm_vpmu::{Host, Mode, Request};
//!
//! let kvm = Kvm::new()?;
//! let plan = Host::probe(&kvm).plan(&Request::new(Mode::Passthrough))?;
//!
//! let vm = kvm.create_vm()?;
//! vm.create_irq_chip()?;
//! plan.configure_vm(&vm)?;
//!
//! let vcpu = plan.create_vcpu(&vm, 0)?;
//! let mut cpuid = kvm.get_supported_cpuid(kvm_bindings::KVM_MAX_CPUID_ENTRIES)?;
//! plan.configure_cpuid(&mut cpuid);
//! vcpu.set_cpuid2(&cpuid)?;
//! plan.configure_vcpu(&vcpu)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! With [`Mode::NmiPassthrough`], also keep each vCPU's thread on [`Plan::vcpu_cpus`]. For a
//! snapshot, see [`Plan::save`].

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod cpuid;
mod error;
mod event;
mod filter;
mod host;
mod lbr;
mod msr_groups;
mod perf_capabilities;
mod plan;
mod registers;
mod request;
mod statistics;
mod subset;
pub mod uapi;

pub use error::{Error, ParseError, Refusal};
pub use event::Event;
pub use filter::Filter;
pub use host::{Counters, Host};
pub use lbr::NoLbr;
pub use msr_groups::MsrGroups;
pub use plan::{Backend, Plan};
pub use registers::Registers;
pub use request::{Mode, Request};
pub use statistics::{Counts, Statistics};
pub use subset::Subset;
pub use tallyvm_nmi::{self as nmi, Policy};

/// The parsers of what the host's kernel writes, for the fuzz targets.
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::event::encode as encode_event;
    pub use crate::statistics::value_offsets;
}
