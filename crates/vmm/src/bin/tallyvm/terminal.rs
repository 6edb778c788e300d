//! Lends the terminal to the guest, and takes it back however the process ends.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::{mem, ptr};

use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

const CONTROL_RIGHT_BRACKET: u8 = 0x1d;

/// The terminal and its settings, where a signal handler can reach them.
static SAVED: OnceLock<(OwnedFd, Termios)> = OnceLock::new();

/// While this lives, every key goes to the guest but Ctrl-], which interrupts this process.
pub struct RawMode(());

impl RawMode {
    /// Does nothing unless `input` is a terminal, and this process is not in its background.
    pub fn enter(input: OwnedFd) -> Option<Self> {
        let saved = termios::tcgetattr(&input).ok()?;
        if is_in_background(&input) {
            return None;
        }
        let (terminal, saved) = SAVED.get_or_init(|| (input, saved));
        fatal_signals().for_each(restore_on);

        let mut raw = saved.clone();
        raw.make_raw();
        raw.output_modes = saved.output_modes;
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
    extern "C" fn restore_and_die(signal: c_int) {
        restore();
        if rustix::process::getpid().is_init() {
            // SAFETY: `_exit` is async-signal-safe. The first process is immune to `raise`.
            unsafe { libc::_exit(128 + signal) };
        }
        // SAFETY: `raise` is async-signal-safe. The default action is back, so the process ends.
        unsafe { libc::raise(signal) };
    }
    // SAFETY: zeros are a valid `sigaction`, and the handler makes only async-signal-safe calls.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        // As under `nohup`, what is ignored stays ignored.
        if action.sa_sigaction != libc::SIG_IGN {
            action.sa_sigaction = restore_and_die as *const () as usize;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

#[cfg(test)]
mod tests {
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
            let _raw = RawMode::enter(terminal.try_clone().unwrap());
            std::panic::resume_unwind(Box::new(settings()));
        };
        let panic = std::thread::scope(|scope| scope.spawn(owner).join());
        assert_ne!(*panic.unwrap_err().downcast::<String>().unwrap(), before);
        assert_eq!(settings(), before);
    }
}
