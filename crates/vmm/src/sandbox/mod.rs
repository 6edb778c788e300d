//! Confines threads to the system calls that their work needs.
//!
//! [`VmBuilder::sandbox`](crate::VmBuilder::sandbox) does so for a machine's own threads. Threads
//! share their memory, so the sandbox is whole only if it covers the others too: see
//! [`VmBuilder::confine_caller`](crate::VmBuilder::confine_caller) and [`confine`].
//!
//! A forbidden call is not carried out. Its thread gets `SIGSYS`, which ends the process unless
//! you handle it; a handler learns the call from [`Violation`].
//!
//! ```no_run
//! use tallyvm::sandbox::Role;
//! use tallyvm::{Config, Vm};
//!
//! let config = Config::builder("vmlinux").build()?;
//! let builder = Vm::builder(&config).sandbox(true);
//! builder.confine_caller(&[Role::Owner]).start()?.wait()?;
//! # Ok::<(), tallyvm::Error>(())
//! ```

mod confine;
mod filter;
mod role;
mod rules;
mod violation;

pub use confine::confine;
pub(crate) use confine::confine_machine_thread;
pub use role::Role;
pub use violation::Violation;
