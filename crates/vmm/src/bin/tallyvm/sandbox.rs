//! Says which call broke the sandbox's rules, and ends the process.

use std::ffi::{CStr, c_int, c_void};
use std::io::{Cursor, Write};
use std::{mem, ptr};

use tallyvm::sandbox::Violation;

use crate::terminal;

/// Firecracker's exit code for the same.
const FORBIDDEN_CALL: c_int = 148;

pub fn report_violations() {
    // SAFETY: zeros are a valid `sigaction`, and the handler makes only async-signal-safe calls.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = report_and_die as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGSYS, &action, ptr::null_mut());
    }
}

extern "C" fn report_and_die(signal: c_int, info: *const libc::siginfo_t, context: *const c_void) {
    terminal::restore();
    // SAFETY: these are the arguments of an `SA_SIGINFO` handler.
    let Some(violation) = (unsafe { Violation::from_signal(info, context) }) else {
        // SAFETY: no pointer is passed. With the default action back, the process ends.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        return;
    };
    let mut name = [0_u8; 16];
    // SAFETY: a thread's name has at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();

    // The thread may hold the allocator's lock, or that of standard error.
    let mut line = Cursor::new([0; 512]);
    _ = writeln!(
        line,
        "tallyvm: the sandbox stopped thread {name:?} at {violation}; this is a bug in tallyvm \
         or an attack by the guest, so please report it; --no-seccomp runs without the sandbox"
    );
    let length = line.position().try_into().unwrap_or(0);
    _ = rustix::io::write(std::io::stderr(), &line.get_ref()[..length]);
    // SAFETY: `_exit` is async-signal-safe.
    unsafe { libc::_exit(FORBIDDEN_CALL) };
}

#[cfg(test)]
mod tests;
