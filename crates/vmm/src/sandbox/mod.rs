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

use std::{io, mem, ptr};

pub use violation::Violation;

use crate::error::{Error, Result};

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
}

/// Limits the calling thread, and those that it starts, to what `roles` need. It also gives up
/// gaining privileges. Neither can be undone, and no role can start a machine.
pub fn confine(roles: &[Role]) -> Result<()> {
    let program = filter::compile(roles).map_err(|e| Error::Sandbox(io::Error::other(e)))?;
    seccompiler::apply_filter(&program).map_err(|error| {
        Error::Sandbox(match error {
            seccompiler::Error::Prctl(cause) | seccompiler::Error::Seccomp(cause) => cause,
            other => io::Error::other(other),
        })
    })
}

/// Also keeps the process's signals from the thread, where the caller's handlers would run under
/// a filter that was not made for them.
pub(crate) fn confine_machine_thread(role: Role) -> Result<()> {
    use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGTTIN, SIGTTOU};
    // SAFETY: zeros are a valid signal set, and it outlives the calls.
    unsafe {
        let mut blocked = mem::zeroed();
        libc::sigfillset(&mut blocked);
        // The thread's own faults, and job control's answer to its use of a terminal.
        for signal in [
            SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGTTIN, SIGTTOU,
        ] {
            libc::sigdelset(&mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, ptr::null_mut());
    }
    confine(&[role])
}
