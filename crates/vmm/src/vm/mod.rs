//! The library's face: a [`Config`], and the [`Vm`] that is made from it. All that spans the
//! layers below is here.

mod builder;
mod commands;
mod config;
mod control;
mod devices;
mod host;
#[cfg(feature = "images")]
mod image;
mod initcalls;
mod installed_kernel;
#[cfg(feature = "kernel-cache")]
mod kernel_cache;
mod machine;
mod metering;
mod observing;
mod probes;
mod restore;
mod shares;
mod snapshots;
mod snapshotter;
#[cfg(feature = "flame-graph")]
mod stacks;
mod virtiofsd;

pub use builder::VmBuilder;
pub use config::Config;
pub use host::{
    check_emulator_filter, check_spin_boost, guest_counters, kernel_series, nmi_verdict, probe,
};
pub use installed_kernel::InstalledKernel;
pub use machine::{Vcpu, Vm};
#[cfg(feature = "flame-graph")]
pub use stacks::{Binary, FunctionShare, Naming, Stacks};
pub use virtiofsd::{check_virtiofsd, find_virtiofsd};
