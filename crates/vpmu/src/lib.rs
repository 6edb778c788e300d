//! Gives a KVM guest its performance counters: emulated, mediated or passed through.
//!
//! The counters belong to the processor's performance monitoring unit (PMU). [`Mode`] lists the
//! ways to give a guest one, and [`Backend`] what KVM then does.
//!
//! Any VMM built on `kvm-ioctls` can use this crate. Describe the PMU that you want in a
//! [`Request`]. [`Host::plan`] returns a [`Plan`] for it, or a [`Refusal`] that says why this host
//! cannot provide it and what to change. Then call the plan at each stage of building the VM:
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
//! With [`Mode::NmiPassthrough`], also pin each vCPU's thread to the CPUs in [`Plan::vcpu_cpus`].
//! To put the PMU's state in a snapshot, see [`Plan::save`].

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod backend;
mod catalogue;
mod counters;
mod cpuid;
mod error;
mod event;
mod evidence;
mod filter;
mod host;
mod kvm_filter;
mod lbr;
mod meter;
mod msr_groups;
mod no_meter;
mod parse_error;
mod perf_capabilities;
mod plan;
mod registers;
mod request;
mod series;
mod statistics;
mod subset;
mod tsx;
pub mod uapi;

pub use backend::Backend;
pub use counters::Counters;
pub use error::{Error, Refusal};
pub use event::Event;
pub use filter::Filter;
pub use host::Host;
pub use lbr::NoLbr;
pub use meter::{Meter, Metered};
pub use msr_groups::MsrGroups;
pub use no_meter::NoMeter;
pub use parse_error::ParseError;
pub use plan::Plan;
pub use registers::Registers;
pub use request::{Mode, Request};
pub use series::{Presence, Series};
pub use statistics::{Counts, Statistics};
pub use subset::Subset;
pub use tallyvm_nmi::{self as nmi, Policy};

/// The parsers of what the host's kernel writes, for the fuzz targets.
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::catalogue::encode as encode_event;
    pub use crate::statistics::value_offsets;
}
