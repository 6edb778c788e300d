//! Tells which call a filter has stopped.

use std::ffi::{c_int, c_void};
use std::fmt;

use syscalls::Sysno;

/// The `si_code` of a signal that a filter sent.
const SYS_SECCOMP: c_int = 1;

/// The start of the `siginfo_t` of a `SIGSYS`.
#[repr(C)]
struct Information {
    signal: c_int,
    errno: c_int,
    code: c_int,
    address: usize,
    call: c_int,
}

/// A system call that the sandbox stopped. Displaying it allocates nothing, so a signal handler may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The call's number.
    pub call: i32,
    /// Its first three arguments.
    pub arguments: [u64; 3],
}

impl Violation {
    /// Reads what a handler of `SIGSYS` was given. `None` if no filter sent the signal.
    ///
    /// # Safety
    ///
    /// The pointers must be the second and third arguments of a running `SA_SIGINFO` handler.
    pub unsafe fn from_signal(
        information: *const libc::siginfo_t,
        context: *const c_void,
    ) -> Option<Self> {
        // SAFETY: the kernel has written both, and `Information` is smaller than `siginfo_t`.
        let (information, context) = unsafe {
            (
                &*information.cast::<Information>(),
                &*context.cast::<libc::ucontext_t>(),
            )
        };
        let register = |index: c_int| context.uc_mcontext.gregs[index as usize].cast_unsigned();
        ((information.signal, information.code) == (libc::SIGSYS, SYS_SECCOMP)).then(|| Self {
            call: information.call,
            arguments: [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX].map(register),
        })
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = usize::try_from(self.call).ok().and_then(Sysno::new);
        let name = known.map_or("unknown", |call| call.name());
        let call = self.call;
        let [first, second, third] = self.arguments;
        write!(
            formatter,
            "system call {call}, {name}({first:#x}, {second:#x}, {third:#x})"
        )
    }
}
