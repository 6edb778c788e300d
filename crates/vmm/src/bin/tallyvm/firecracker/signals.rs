//! Puts off the signals that would end the process, until its drives are synced.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::thread::JoinHandleExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64};
use std::thread::JoinHandle;
use std::{io, mem, ptr};

use rustix::event::EventfdFlags;

use crate::terminal;

/// Those that others send. After a crash of its own, the process is in no state to go on.
const SIGNALS: [c_int; 11] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTERM,
    libc::SIGXCPU,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGPWR,
];

/// A further signal that comes this much later ends the process at once. One that comes sooner is
/// likely part of the same request: `timeout` signals both its child and the child's group.
const FORCE_EXIT_AFTER_MS: i64 = 1000;

static EVENT: OnceLock<OwnedFd> = OnceLock::new();
static IS_CATCHING: AtomicBool = AtomicBool::new(false);
static CAUGHT: AtomicI32 = AtomicI32::new(0);
static CAUGHT_AT_MS: AtomicI64 = AtomicI64::new(i64::MAX);

/// Does what the sandbox would not allow later.
pub fn prepare() -> io::Result<()> {
    _ = EVENT.set(rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?);
    Ok(())
}

/// From now on, the main loop must watch [`event`] and [`caught`]. This takes the place of the
/// terminal's handlers, so it comes after them.
pub fn catch() {
    IS_CATCHING.store(true, SeqCst);
    for signal in SIGNALS {
        // SAFETY: zeros are a valid `sigaction`, and the handler makes only async-signal-safe calls.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            // As under `nohup`, what is ignored stays ignored.
            if action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = note as *const () as usize;
                action.sa_flags = libc::SA_RESTART;
                libc::sigaction(signal, &action, ptr::null_mut());
            }
        }
    }
}

/// Becomes readable when a signal is caught.
pub fn event() -> Option<BorrowedFd<'static>> {
    EVENT.get().map(AsFd::as_fd)
}

pub fn caught() -> Option<c_int> {
    Some(CAUGHT.load(SeqCst)).filter(|&signal| signal != 0)
}

/// Ends the process as `signal` would have. Safe in a signal handler.
pub fn die(signal: c_int) -> ! {
    terminal::restore();
    // SAFETY: zeros are a valid signal set, and all these calls are async-signal-safe.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
        libc::raise(signal);
        // The first process of a PID namespace is immune to that.
        libc::_exit(128 + signal)
    }
}

/// Ends the process as `signal` would have, but only once `thread` does not have it blocked.
/// Returns if the thread ends first.
pub fn die_through(thread: JoinHandle<()>, signal: c_int) {
    terminal::restore();
    // SAFETY: no handler is installed, and the thread has not been joined.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_kill(thread.as_pthread_t(), signal);
    }
    _ = thread.join();
}

/// Keeps the signals that would end the process at once from the thread that made it, and from
/// those that it starts. A thread that drops it, or a clone of it, takes them again.
#[derive(Clone)]
pub struct Blocked(libc::sigset_t);

impl Blocked {
    pub fn new() -> Self {
        use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        // SAFETY: zeros are a valid signal set, and both sets outlive the calls.
        unsafe {
            let mut blocked = mem::zeroed();
            libc::sigfillset(&mut blocked);
            for own_fault in [SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
                libc::sigdelset(&mut blocked, own_fault);
            }
            if IS_CATCHING.load(SeqCst) {
                for signal in SIGNALS {
                    libc::sigdelset(&mut blocked, signal);
                }
            }
            let mut before = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
            Self(before)
        }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set outlives the call.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

extern "C" fn note(signal: c_int) {
    let now = now_ms();
    let first = CAUGHT_AT_MS.fetch_min(now, SeqCst).min(now);
    if now - first >= FORCE_EXIT_AFTER_MS {
        die(signal);
    }
    _ = CAUGHT.compare_exchange(0, signal, SeqCst, SeqCst);
    if let Some(event) = event() {
        _ = rustix::io::write(event, &1_u64.to_ne_bytes());
    }
}

fn now_ms() -> i64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call fills `time`, and is async-signal-safe.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}
