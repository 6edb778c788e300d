//! A microVM monitor whose guests get the hardware performance counters.
//!
//! A [`Config`] describes a machine and is checked once, when it is built. A [`Vm`] is that
//! machine, running. It runs [`Command`]s, and can be saved as a [`Snapshot`] and cloned.
//!
//! ```no_run
//! use std::time::Duration;
//! use tallyvm::{Command, Config, Vm, pmu};
//!
//! let pmu = pmu::Request::new(pmu::Mode::Passthrough);
//! let config = Config::builder("vmlinux").pmu(pmu).program("sort").build()?;
//! let vm = Vm::builder(&config).start()?;
//! let command = Command::new("sort").input("b\na\n").timeout(Duration::from_secs(60));
//! let output = vm.run(&command.events(["instructions:u"]))?;
//! assert!(output.status.success() && output.stdout == b"a\nb\n");
//! println!("{:?} instructions", output.count("instructions:u"));
//! # Ok::<(), tallyvm::Error>(())
//! ```
//!
//! Counts and profiles come from inside the guest, so they cannot be used to bill a hostile one.
//!
//! # Features
//!
//! | feature | adds | default |
//! |---|---|---|
//! | `flame-graph` | `Profile::stacks`: symbols and flame graphs | with `cli` |
//! | `cli` | The `tallyvm` command | on |
//!
//! # In your process
//!
//! The library has no global state, never exits the process, and does not touch the terminal.
//! It installs no signal handler. To interrupt a vCPU it sends `SIGSTKFLT` to that vCPU's thread.
//! A machine's threads keep signals blocked, so a handler of yours never runs on one of them.

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod agent;
mod config;
mod control;
mod devices;
mod elf;
mod error;
mod extents;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod input;
mod lifecycle;
mod output;
mod placement;
mod profile;
mod program;
mod random;
pub mod sandbox;
mod signals;
mod snapshot;
mod vcpu;
mod vm;
mod x86;

pub use agent::{Command, Count, Output, Running, Sampling, Signaller};
pub use config::{
    Balloon, Cache, Config, ConfigBuilder, Drive, Entropy, Interface, Ipv4Settings, MacAddress,
    Machine, RateLimit, TokenBucket, Vsock,
};
pub use devices::virtio::{
    BalloonStatistics, DriveStatistics, EntropyStatistics, InterfaceStatistics, Traffic,
    VsockStatistics,
};
pub use error::{Error, Result};
pub use host::{guest_counters, nmi_verdict, probe};
pub use lifecycle::Exit;
pub use output::OutputFile;
pub use profile::Profile;
#[cfg(feature = "flame-graph")]
pub use profile::Stacks;
pub use program::InstalledKernel;
pub use snapshot::Snapshot;
pub use tallyvm_vpmu as pmu;
pub use vm::{Vcpu, Vm, VmBuilder};
pub use x86::cmdline::DEFAULT_BOOT_ARGS;
