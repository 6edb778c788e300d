//! A simulated Intel host with VMX and a PMU: Bochs with our patches, booting Linux with or
//! without ours. `docs/lab.md` is the manual.
//!
//! ```no_run
//! use tallyvm_lab::{HostKind, Lab, Run};
//!
//! let mut run = Run::new(["perf", "stat", "true"]);
//! run.host = HostKind::Mediated;
//! let outcome = Lab::from_env()?.run(&run, &mut std::io::stdout(), &mut std::io::stderr())?;
//! assert_eq!(outcome.code, 0);
//! # anyhow::Ok(())
//! ```

mod bochs;
mod build_all;
mod cache;
mod check_all;
mod check_series;
mod checkout;
mod console;
mod cpu;
mod debian;
mod distro;
mod distro_tests;
mod guest;
mod guest_package;
mod host;
mod host_package;
mod initramfs;
mod install;
mod kconfig;
mod kernel;
mod kernel_series;
mod lab;
mod observation;
mod package_config;
mod packages;
mod packaging;
mod processors;
mod profile;
mod programs;
mod progress;
mod pvh;
mod release;
mod run;
mod runtimes;
mod selftests;
mod series;
mod session;
mod settings;
mod simulator;
mod sources;
mod stand_in;
mod stand_in_tests;
mod tool;
mod variant;
mod web;

pub use crate::cache::{Cache, Key};
pub use crate::check_all::Check;
pub use crate::cpu::Cpu;
pub use crate::distro_tests::Pass;
pub use crate::guest::Guest;
pub use crate::host::{ALLOW_LVTPC, HostKind, NO_THROTTLING};
pub use crate::kernel::Kernel;
pub use crate::lab::Lab;
pub use crate::observation::Observation;
pub use crate::packaging::Packaging;
pub use crate::programs::Programs;
pub use crate::run::Run;
pub use crate::selftests::Sweep;
pub use crate::session::{DeadlinePassed, Outcome};
pub use crate::settings::Settings;
pub use crate::stand_in::StandIn;
pub use crate::variant::Variant;
pub use tallyvm_lab_init::OBSERVED_A_GUEST;
