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

mod filter;
mod rules;
mod violation;

use std::io;

pub use violation::Violation;

use crate::error::{Error, Result};
use rules::Rule;

/// A kind of work, for which a thread may make certain system calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Runs a vCPU, and answers its accesses to devices.
    Vcpu,
    /// Feeds the serial port.
    Console,
    /// Serves a drive.
    Block,
    /// Serves a network interface.
    Net,
    /// Serves a socket device that only the agent uses.
    Agent,
    /// Serves a socket device that has a path on the host.
    Vsock,
    /// Serves the entropy device.
    Entropy,
    /// Serves the balloon.
    Balloon,
    /// Holds a started [`Vm`](crate::Vm): waits for it, pauses, updates, stops and drops it.
    Owner,
    /// Starts threads, which keep its filter, and calls the guest's agent, as
    /// [`Vm::run`](crate::Vm::run) does.
    Runner,
    /// Opens, makes, renames and removes files: a program's outputs, or a drive's new path.
    Files,
    /// Takes snapshots, and makes their files.
    Snapshots,
    /// Accepts connections on a socket that is already listening.
    Server,
    /// Follows one command of [`Vm::spawn`](crate::Vm::spawn). Its output files need `Files` too.
    Command,
}

/// Limits the calling thread, and those that it starts, to what `roles` need. It also gives up
/// gaining privileges. Neither can be undone, and no role can start a machine.
///
/// A thread may be confined again. It then keeps only what both sets of roles allow.
pub fn confine(roles: &[Role]) -> Result<()> {
    apply(rules::of_caller(roles))
}

/// As [`confine`], for a thread that has no reason to add another filter.
pub(crate) fn confine_machine_thread(roles: &[Role]) -> Result<()> {
    apply(rules::of(roles))
}

fn apply(rules: impl Iterator<Item = Rule>) -> Result<()> {
    let program = filter::compile(rules).map_err(|e| Error::Sandbox(io::Error::other(e)))?;
    seccompiler::apply_filter(&program).map_err(|error| {
        Error::Sandbox(match error {
            seccompiler::Error::Prctl(cause) | seccompiler::Error::Seccomp(cause) => cause,
            other => io::Error::other(other),
        })
    })
}
