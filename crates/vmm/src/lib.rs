//! A microVM monitor whose guests get the hardware performance counters.
//!
//! A [`Config`] describes a machine and is checked once, when it is built. A [`Vm`] is that
//! machine, running.
//!
//! ```no_run
//! use tallyvm::{Config, Program, Vm, pmu};
//!
//! let config = Config::builder("vmlinux")
//!     .pmu(pmu::Request::new(pmu::Mode::Passthrough))
//!     .program(Program::new("perf").args(["stat", "./work"]).file("work"))
//!     .build()?;
//! let vm = Vm::builder(&config).start()?;
//! let finished = vm.run_program(None, std::io::stdout(), std::io::stderr())?;
//! assert!(finished.status.success());
//! # Ok::<(), tallyvm::Error>(())
//! ```
//!
//! # In your process
//!
//! The library has no global state, never exits the process, and does not touch the terminal.
//! It installs no signal handler. To interrupt a vCPU it sends `SIGRTMIN` to that vCPU's thread,
//! which keeps the signal blocked, so that a handler of yours never sees it.

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod config;
mod control;
mod devices;
mod elf;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod input;
mod lifecycle;
mod placement;
mod program;
pub mod sandbox;
mod vcpu;
mod vm;
mod x86;

pub use config::{
    Balloon, Cache, Config, ConfigBuilder, Drive, Entropy, Interface, Ipv4Settings, MacAddress,
    RateLimit, TokenBucket, Vsock,
};
pub use devices::virtio::{
    BalloonStatistics, DriveStatistics, EntropyStatistics, InterfaceStatistics, Traffic,
    VsockStatistics,
};
pub use error::{Error, Result};
pub use host::{guest_counters, nmi_verdict, probe};
pub use lifecycle::Exit;
pub use program::{Finished, Program};
pub use tallyvm_vpmu as pmu;
pub use vm::{Vcpu, Vm, VmBuilder};
pub use x86::cmdline::DEFAULT_BOOT_ARGS;
