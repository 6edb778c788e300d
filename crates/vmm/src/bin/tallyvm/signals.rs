//! The signals that are the program's. Those that ask a process to end are held back until the
//! results are safe.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::{io, mem, ptr};

const ENDING: [c_int; 3] = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];
/// These only go to the program, which decides what they mean.
const PASSED_ON: [c_int; 3] = [libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2];
/// Nothing else uses it, and by default it does nothing.
const WAKING: c_int = libc::SIGURG;

/// While this lives, those signals come through a descriptor. So they do for threads that are
/// started meanwhile. Dropping it lets the first that was taken end the process after all, which
/// is how a shell knows to stop its script.
pub struct HeldSignals {
    queue: OwnedFd,
    old_mask: libc::sigset_t,
    first: Option<c_int>,
}

/// What a signal asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    End(c_int),
    PassOn(c_int),
    Resize,
}

impl HeldSignals {
    pub fn new(has_program: bool) -> io::Result<Self> {
        let mut held = ENDING.to_vec();
        if has_program {
            held.extend(PASSED_ON);
            held.push(libc::SIGWINCH);
        }
        // SAFETY: zeros are a valid signal set, the sets outlive the calls, and the descriptor is new.
        unsafe {
            let mut set = mem::zeroed();
            let mut old_mask = mem::zeroed();
            // As under `nohup`, what is ignored stays ignored.
            for signal in held.into_iter().filter(|&signal| !is_ignored(signal)) {
                libc::sigaddset(&mut set, signal);
            }
            let queue = libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
            if queue < 0 {
                return Err(io::Error::last_os_error());
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut old_mask);
            Ok(Self {
                queue: OwnedFd::from_raw_fd(queue),
                old_mask,
                first: None,
            })
        }
    }

    pub fn take(&mut self) -> Option<Request> {
        let mut information = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.queue, &mut information).ok()?;
        let signal = c_int::from_ne_bytes(*information.first_chunk()?);
        if signal == libc::SIGWINCH {
            return Some(Request::Resize);
        }
        if PASSED_ON.contains(&signal) {
            return Some(Request::PassOn(signal));
        }
        self.first.get_or_insert(signal);
        Some(Request::End(signal))
    }
}

impl AsFd for HeldSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        // SAFETY: the set outlives the call, and the signal's action is the default or our own.
        unsafe {
            if let Some(signal) = self.first {
                libc::raise(signal);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.old_mask, ptr::null_mut());
        }
    }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and the call only reads the signal's.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Has the system call in which `thread` waits fail with `EINTR`.
pub fn wake<T>(thread: &JoinHandle<T>) {
    extern "C" fn do_nothing(_: c_int) {}
    // SAFETY: zeros are a valid `sigaction`, the handler does nothing, and a thread that has a
    // handle has not been joined.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = do_nothing as *const () as usize;
        libc::sigaction(WAKING, &action, ptr::null_mut());
        libc::pthread_kill(thread.as_pthread_t(), WAKING);
    }
}
