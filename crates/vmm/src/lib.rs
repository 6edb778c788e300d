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
//! The guest reports its counts and profiles itself, and can lie. Do not use them for billing.
//!
//! # Features
//!
//! | feature | adds | default |
//! |---|---|---|
//! | `flame-graph` | `Profile::stacks`: symbols and flame graphs | with `cli` |
//! | `images` | The `image` module and `ConfigBuilder::image`: container images from files | with `cli` |
//! | `registry` | The same, and pulls from registries | with `cli` |
//! | `kernel-cache` | `InstalledKernel::unpacked`: a quicker start of the distribution's kernel | with `cli` |
//! | `cli` | The `tallyvm` command | on |
//!
//! # In your process
//!
//! The library has no global state, never exits the process, and does not touch the terminal.
//! It installs no signal handler. To interrupt a vCPU it sends `SIGSTKFLT` to that vCPU's thread.
//! A machine's threads keep signals blocked, so a handler of yours never runs on one of them.
//!
//! It reads the working directory and `PATH` only to find a program or a file that you have named.
//! It logs through the [`log`] facade, and only from the threads that call it.

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod arch;
mod client;
mod config;
mod devices;
mod error;
mod exit;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod memory;
mod output;
mod runtime;
pub mod sandbox;
mod snapshot;
mod sys;
mod vm;

pub use arch::x86::{DEFAULT_BOOT_ARGS, EmulatorContext, EmulatorRefusal};
pub use client::{CallGraph, MarkError, Region};
pub use client::{Command, Count, Output, Profile, Running, Sampling, Signaller, TerminalSize};
pub use config::{
    Balloon, Cache, ConfigBuilder, Drive, EmulatorFilter, Entropy, Interface, Ipv4Settings,
    MacAddress, Machine, RateLimit, Share, SpinBoost, TokenBucket, Vsock,
};
pub use devices::virtio::balloon::BalloonStatistics;
pub use devices::virtio::block::DriveStatistics;
pub use devices::virtio::entropy::EntropyStatistics;
pub use devices::virtio::net::{InterfaceStatistics, Traffic};
pub use devices::virtio::vsock::VsockStatistics;
pub use error::{Error, Result};
pub use exit::Exit;
pub use output::OutputFile;
pub use runtime::Scope as ObserverScope;
pub use snapshot::Snapshot;
#[cfg(feature = "images")]
pub use tallyvm_bundle::image;
pub use tallyvm_events as events;
pub use tallyvm_observe as observe;
pub use tallyvm_vpmu as pmu;
#[cfg(feature = "flame-graph")]
pub use vm::{Binary, FunctionShare, Naming, Stacks};
pub use vm::{Config, InstalledKernel, Vcpu, Vm, VmBuilder, guest_counters, nmi_verdict, probe};
pub use vm::{
    check_emulator_filter, check_spin_boost, check_virtiofsd, find_virtiofsd, kernel_series,
};
