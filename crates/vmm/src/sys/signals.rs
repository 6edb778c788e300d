//! Keeps signals from a thread.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::{mem, ptr};

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGTTIN, SIGTTOU};

/// A thread's own faults, and job control's answer to its use of a terminal.
const NEVER_BLOCKED: [c_int; 8] = [
    SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGTTIN, SIGTTOU,
];

fn blockable() -> libc::sigset_t {
    // SAFETY: zeros are a valid signal set, and it outlives the calls.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigfillset(&mut signals);
        for signal in NEVER_BLOCKED {
            libc::sigdelset(&mut signals, signal);
        }
        signals
    }
}

/// Leaves the process's signals to its other threads, for good.
pub fn leave_to_others() {
    // SAFETY: the set is valid, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &blockable(), ptr::null_mut()) };
}

/// For a new process, which would otherwise inherit the mask. It is safe after a fork.
pub fn unblock_all() {
    // SAFETY: the set is valid, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &blockable(), ptr::null_mut()) };
}

/// While this lives, the signals that would come to its thread wait.
#[must_use]
pub struct Deferred {
    /// Only those that were not blocked already, so that several may be dropped in any order.
    signals: libc::sigset_t,
    same_thread: PhantomData<*const ()>,
}

impl Deferred {
    pub fn new() -> Self {
        let mut signals = blockable();
        // SAFETY: zeros are a valid signal set, and both sets outlive the calls.
        unsafe {
            let mut before = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, &mut before);
            for signal in 1..=libc::SIGRTMAX() {
                if libc::sigismember(&before, signal) == 1 {
                    libc::sigdelset(&mut signals, signal);
                }
            }
        }
        Self {
            signals,
            same_thread: PhantomData,
        }
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        // SAFETY: the set is valid, and the old one is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &self.signals, ptr::null_mut()) };
    }
}
