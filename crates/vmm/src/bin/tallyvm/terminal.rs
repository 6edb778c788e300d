//! Lends the terminal to the guest, and takes it back however the process ends.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::{io, mem, ptr};

use libc::siginfo_t;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use tallyvm::TerminalSize;

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

const CONTROL_RIGHT_BRACKET: u8 = 0x1d;

/// The terminal and its settings, where a signal handler can reach them.
static SAVED: OnceLock<(OwnedFd, Termios)> = OnceLock::new();

/// While this lives, every key goes to the guest but Ctrl-], which interrupts this process.
pub struct RawMode(());

impl RawMode {
    /// A kernel's early messages may end in a bare line feed, so output is still translated.
    pub fn for_console(input: OwnedFd) -> Option<Self> {
        Self::enter(input, true)
    }

    /// The program's own terminal translates its output.
    pub fn for_program(input: OwnedFd) -> Option<Self> {
        Self::enter(input, false)
    }

    /// Does nothing unless `input` is a terminal, and this process is not in its background.
    fn enter(input: OwnedFd, translates_output: bool) -> Option<Self> {
        let saved = termios::tcgetattr(&input).ok()?;
        if is_in_background(&input) {
            return None;
        }
        let (terminal, saved) = SAVED.get_or_init(|| (input, saved));
        fatal_signals().for_each(restore_on);

        let mut raw = saved.clone();
        raw.make_raw();
        if translates_output {
            raw.output_modes = saved.output_modes;
        }
        raw.local_modes |= LocalModes::ISIG;
        raw.special_codes[SpecialCodeIndex::VINTR] = CONTROL_RIGHT_BRACKET;
        raw.special_codes[SpecialCodeIndex::VQUIT] = libc::_POSIX_VDISABLE;
        raw.special_codes[SpecialCodeIndex::VSUSP] = libc::_POSIX_VDISABLE;
        termios::tcsetattr(terminal, OptionalActions::Now, &raw).ok()?;
        Some(Self(()))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

/// The size of the terminal that standard output is, or else of the one that standard input is.
pub fn size() -> Option<TerminalSize> {
    let size = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin()));
    let size = size
        .ok()
        .filter(|size| size.ws_row > 0 && size.ws_col > 0)?;
    Some(TerminalSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Whether reading `terminal`, or changing its settings, would stop this process.
pub fn is_in_background(terminal: impl AsFd) -> bool {
    // Asked first, so that any terminal puts the sandbox to the test, not only a controlling one.
    let own = rustix::process::getpgrp();
    termios::tcgetpgrp(terminal).is_ok_and(|foreground| foreground != own)
}

/// Safe in a signal handler.
pub fn restore() {
    if let Some((terminal, saved)) = SAVED.get() {
        _ = termios::tcsetattr(terminal, OptionalActions::Now, saved);
    }
}

/// The signals that can be caught and that would otherwise end the process. `SIGSYS` has a handler
/// of its own.
fn fatal_signals() -> impl Iterator<Item = c_int> {
    use libc::{SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    let others = [
        SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH,
    ];
    (1..libc::SIGSYS)
        .chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
        .filter(move |signal| !others.contains(signal))
}

/// Has `signal` restore the terminal, if it was taken, and end the process.
pub fn restore_on(signal: c_int) {
    let handler = restore_and_die as Handler as usize;
    // SAFETY: zeros are a valid `sigaction`, and the handler makes only async-signal-safe calls.
    // An action with `SA_SIGINFO` holds a `Handler`, unless it is to ignore or the default.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        // As under `nohup`, what is ignored stays ignored.
        if [libc::SIG_IGN, handler].contains(&action.sa_sigaction) {
            return;
        }
        if let Some(slot) = overflow_handler(signal)
            && action.sa_sigaction != libc::SIG_DFL
            && action.sa_flags & libc::SA_SIGINFO != 0
        {
            _ = slot.set(mem::transmute::<usize, Handler>(action.sa_sigaction));
        }
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

/// Where to keep the handler with which Rust's runtime reports a stack overflow.
fn overflow_handler(signal: c_int) -> Option<&'static OnceLock<Handler>> {
    static ON_SIGSEGV: OnceLock<Handler> = OnceLock::new();
    static ON_SIGBUS: OnceLock<Handler> = OnceLock::new();
    match signal {
        libc::SIGSEGV => Some(&ON_SIGSEGV),
        libc::SIGBUS => Some(&ON_SIGBUS),
        _ => None,
    }
}

unsafe extern "C" fn restore_and_die(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    restore();
    if let Some(handler) = overflow_handler(signal).and_then(OnceLock::get) {
        // SAFETY: these are the kernel's arguments. The handler returns unless a stack overflowed.
        unsafe { handler(signal, info, context) };
    }
    if rustix::process::getpid().is_init() {
        // SAFETY: `_exit` is async-signal-safe. The first process is immune to `raise`.
        unsafe { libc::_exit(128 + signal) };
    }
    // SAFETY: `raise` is async-signal-safe. The default action is back, so the process ends.
    unsafe { libc::raise(signal) };
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::process::Command;
    use std::{env, thread};

    use rustix::process::{DumpableBehavior, set_dumpable_behavior};
    use rustix::pty::{self, OpenptFlags};
    use tallyvm::sandbox::{Role, confine};

    use super::*;

    #[test]
    fn a_confined_thread_takes_the_terminal_and_its_panic_restores_it() {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY;
        let controller = pty::openpt(flags).unwrap();
        pty::unlockpt(&controller).unwrap();
        let terminal = pty::ioctl_tiocgptpeer(&controller, flags).unwrap();
        let settings = || format!("{:?}", termios::tcgetattr(&terminal).unwrap());
        let before = settings();

        let owner = || {
            confine(&[Role::Owner]).unwrap();
            let _raw = RawMode::for_console(terminal.try_clone().unwrap());
            std::panic::resume_unwind(Box::new(settings()));
        };
        let panic = thread::scope(|scope| scope.spawn(owner).join());
        assert_ne!(*panic.unwrap_err().downcast::<String>().unwrap(), before);
        assert_eq!(settings(), before);
    }

    fn recurse(depth: u64) -> u64 {
        match black_box(depth) {
            u64::MAX => 0,
            _ => black_box(recurse(depth + 1)),
        }
    }

    #[test]
    fn a_stack_overflow_in_the_sandbox_is_still_reported() {
        const IS_CHILD: &str = "TALLYVM_TEST_OVERFLOW";
        if env::var_os(IS_CHILD).is_some() {
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
            fatal_signals().for_each(restore_on);
            confine(&[Role::Runner]).unwrap();
            thread::spawn(|| recurse(0)).join().unwrap();
        }
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap()])
            .env(IS_CHILD, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(report.contains("has overflowed its stack"), "{output:?}");
        assert!(!output.status.success());
    }
}
