//! How a machine pauses and ends, and how its threads learn of it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io, mem};

use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::Pid;
use vmm_sys_util::signal::SIGRTMIN;

use crate::error::{Context, Error, Result};
use crate::sandbox::{self, Role};

/// Why a machine ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// The guest powered off. A bare payload does so by writing the byte 0x34 to port 0x600.
    PowerOff,
    /// The guest asked for a reboot.
    Reboot,
    /// The guest's Linux panicked.
    Panic,
    /// A vCPU met an exception that the guest could not handle.
    TripleFault,
    /// [`Vm::stop`](crate::Vm::stop) was called.
    Stopped,
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::PowerOff => "the guest powered off",
            Self::Reboot => "the guest rebooted",
            Self::Panic => "the guest's kernel panicked",
            Self::TripleFault => "the guest crashed with a triple fault",
            Self::Stopped => "the guest was stopped",
        })
    }
}

/// Shared by all of a machine's threads. The first to end the machine says why.
pub struct Lifecycle {
    outcome: OnceLock<Result<Exit, String>>,
    activity: Mutex<Activity>,
    /// Signalled when the machine ends, resumes, or comes to rest for a pause.
    changed: Condvar,
    /// Readable for good once the machine has ended.
    ended_event: OwnedFd,
}

#[derive(Default)]
struct Activity {
    /// The threads that may be inside `KVM_RUN`. Each leaves the list before it ends.
    vcpu_threads: Vec<Pid>,
    /// How many [`Working`] guards exist.
    workers: usize,
    is_paused: bool,
    /// How many errands the threads at rest have been sent on.
    errands: u64,
}

impl Activity {
    fn kick_vcpus(&self) {
        for thread in &self.vcpu_threads {
            // SAFETY: no pointer is passed. The thread is alive, as it is on the locked list.
            unsafe { libc::tgkill(libc::getpid(), thread.as_raw_pid(), SIGRTMIN()) };
        }
    }
}

/// A thread's leave to change the guest's state. A pause waits until none is left.
#[must_use]
pub struct Working<'a>(&'a Lifecycle);

impl Drop for Working<'_> {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        activity.workers -= 1;
        if activity.is_paused && activity.workers == 0 {
            self.0.changed.notify_all();
        }
    }
}

impl Lifecycle {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            outcome: OnceLock::new(),
            activity: Mutex::default(),
            changed: Condvar::new(),
            ended_event: rustix::event::eventfd(0, EventfdFlags::CLOEXEC)
                .context("create an eventfd")?,
        }))
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn ended_event(&self) -> BorrowedFd<'_> {
        self.ended_event.as_fd()
    }

    pub fn end(&self, outcome: Result<Exit>) {
        let activity = lock(&self.activity);
        if self.outcome.set(outcome.map_err(|e| e.to_string())).is_ok() {
            activity.kick_vcpus();
            _ = rustix::io::write(&self.ended_event, &1_u64.to_ne_bytes());
            self.changed.notify_all();
        }
    }

    /// Waits while the machine is paused. Gives `None` once it has ended.
    ///
    /// A thread holds one guard at most, and drops it before it waits for more to do.
    pub fn work(&self) -> Option<Working<'_>> {
        self.work_or(&mut { u64::MAX }, || ())
    }

    /// As `work`, but while it waits it runs `errand` for each [`Self::send_errand`] after the
    /// first `done`.
    pub fn work_or(&self, done: &mut u64, mut errand: impl FnMut()) -> Option<Working<'_>> {
        let mut activity = lock(&self.activity);
        while activity.is_paused && !self.has_ended() {
            if activity.errands > *done {
                *done += 1;
                drop(activity);
                errand();
                activity = lock(&self.activity);
            } else {
                activity = (self.changed.wait(activity)).unwrap_or_else(PoisonError::into_inner);
            }
        }
        (!self.has_ended()).then(|| {
            activity.workers += 1;
            Working(self)
        })
    }

    /// Returns whether all threads came to rest within `patience`. If not, the machine runs on.
    pub fn pause(&self, patience: Duration) -> bool {
        let mut activity = lock(&self.activity);
        if !mem::replace(&mut activity.is_paused, true) {
            activity.kick_vcpus();
        }
        let is_busy = |activity: &mut Activity| activity.is_paused && activity.workers > 0;
        let (activity, wait) = (self.changed.wait_timeout_while(activity, patience, is_busy))
            .unwrap_or_else(PoisonError::into_inner);
        drop(activity);
        if wait.timed_out() {
            self.resume();
        }
        !wait.timed_out()
    }

    /// The machine must be paused, and stay so until the errands are done.
    pub fn send_errand(&self) {
        lock(&self.activity).errands += 1;
        self.changed.notify_all();
    }

    pub fn resume(&self) {
        lock(&self.activity).is_paused = false;
        self.changed.notify_all();
    }

    pub fn is_paused(&self) -> bool {
        lock(&self.activity).is_paused && !self.has_ended()
    }

    pub fn wait(&self) -> Result<Exit> {
        self.outcome.wait().clone().map_err(Error::Guest)
    }

    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>> {
        let guard = lock(&self.activity);
        drop((self.changed).wait_timeout_while(guard, timeout, |_| !self.has_ended()));
        self.has_ended().then(|| self.wait()).transpose()
    }

    /// Waits until one of `fds` is ready, and then returns true, or until the machine has ended.
    pub fn poll(&self, fds: &[(BorrowedFd<'_>, PollFlags)]) -> io::Result<bool> {
        let mut fds: Vec<_> = (fds.iter().copied())
            .chain([(self.ended_event.as_fd(), PollFlags::IN)])
            .map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags))
            .collect();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, None))?;
        Ok(!self.has_ended())
    }

    /// Reads from a caller's input. Gives `None` if the machine ends first. An input that cannot
    /// be read, such as a terminal that has hung up, is at its end.
    pub fn read(&self, input: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        while self.poll(&[(input, PollFlags::IN)])? {
            match rustix::io::read(input, &mut *buffer) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                result => return Ok(Some(result.unwrap_or(0))),
            }
        }
        Ok(None)
    }

    /// Runs `work`, during which a pause or the end of the machine sends this thread `SIGRTMIN`.
    pub fn kickable<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Listed<'a>(&'a Lifecycle, Pid);
        impl Drop for Listed<'_> {
            fn drop(&mut self) {
                (lock(&self.0.activity).vcpu_threads).retain(|&thread| thread != self.1);
            }
        }
        let listed = Listed(self, rustix::thread::gettid());
        lock(&self.activity).vcpu_threads.push(listed.1);
        work()
    }
}

/// A machine's threads. Dropping them ends the machine and waits for them.
pub struct Threads {
    pub lifecycle: Arc<Lifecycle>,
    handles: Vec<JoinHandle<()>>,
    is_sandboxed: bool,
}

impl Threads {
    pub fn new(is_sandboxed: bool) -> Result<Self> {
        Ok(Self {
            lifecycle: Lifecycle::new()?,
            handles: Vec::new(),
            is_sandboxed,
        })
    }

    /// Starts a thread whose failure or panic ends the machine.
    pub fn spawn(
        &mut self,
        name: String,
        role: Role,
        work: impl FnOnce(&Lifecycle) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.spawn_prepared(name, role, || Ok(work)).map(drop)
    }

    /// The new thread gets its work from `prepare`, which runs outside the sandbox. Returns the
    /// thread's ID once it is inside.
    pub fn spawn_prepared<W: FnOnce(&Lifecycle) -> Result<()>>(
        &mut self,
        name: String,
        role: Role,
        prepare: impl FnOnce() -> Result<W> + Send + 'static,
    ) -> Result<Pid> {
        let (lifecycle, is_sandboxed) = (Arc::clone(&self.lifecycle), self.is_sandboxed);
        let (report, started) = mpsc::sync_channel(1);
        let body = move |lifecycle: &Lifecycle| {
            let confine = || is_sandboxed.then(|| sandbox::confine_machine_thread(role));
            match prepare().and_then(|work| confine().transpose().and(Ok(work))) {
                Ok(work) => {
                    _ = report.send(Ok(rustix::thread::gettid()));
                    work(lifecycle)
                }
                Err(error) => {
                    _ = report.send(Err(error));
                    Ok(())
                }
            }
        };
        let handle = thread::Builder::new().name(name.clone()).spawn(move || {
            let result = panic::catch_unwind(AssertUnwindSafe(|| body(&lifecycle)))
                .unwrap_or_else(|_| Err(Error::Guest(format!("the {name} thread panicked"))));
            if let Err(error) = result {
                lifecycle.end(Err(error));
            }
        });
        self.handles.push(handle.context("start a thread")?);
        (started.recv().map_err(io::Error::other)).context("start a thread")?
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.lifecycle.end(Ok(Exit::Stopped));
        for handle in self.handles.drain(..) {
            _ = handle.join();
        }
    }
}

/// Ignores poisoning: a panic ends the machine, and the other threads only have to get out.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn no_work_is_done_between_a_pause_and_its_resumption() {
        let steps = Arc::new(AtomicU64::new(0));
        let mut threads = Threads::new(false).unwrap();
        let counter = Arc::clone(&steps);
        let worker = move |lifecycle: &Lifecycle| {
            while let Some(_working) = lifecycle.work() {
                counter.fetch_add(1, SeqCst);
                thread::sleep(Duration::from_micros(200));
                counter.fetch_add(1, SeqCst);
            }
            Ok(())
        };
        threads
            .spawn("worker".into(), Role::Console, worker)
            .unwrap();
        for _ in 0..20 {
            assert!(threads.lifecycle.pause(PATIENCE));
            let at_rest = steps.load(SeqCst);
            assert_eq!(at_rest % 2, 0, "paused in the middle of the work");
            thread::sleep(Duration::from_millis(1));
            assert_eq!(steps.load(SeqCst), at_rest);
            threads.lifecycle.resume();
            while steps.load(SeqCst) == at_rest {
                thread::yield_now();
            }
        }
        // Dropping the threads must end a paused machine too.
        assert!(threads.lifecycle.pause(PATIENCE));
    }

    #[test]
    fn a_pause_that_a_stuck_thread_holds_up_is_called_off() {
        let lifecycle = Lifecycle::new().unwrap();
        let _stuck = lifecycle.work();
        assert!(!lifecycle.pause(Duration::from_millis(1)));
        assert!(!lifecycle.is_paused());
    }
}
