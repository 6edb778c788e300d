//! The one state machine by which a machine runs, pauses, is saved and ends.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::sys::lock;

/// Interrupts a vCPU. Linux has no use of its own for this signal, and, unlike a real-time one, it
/// is sent even when the user has reached `RLIMIT_SIGPENDING`.
pub const KICK: c_int = libc::SIGSTKFLT;

/// Shared by all of a machine's threads. The first to end the machine says why.
pub struct Lifecycle {
    outcome: OnceLock<Result<Exit, String>>,
    activity: Mutex<Activity>,
    /// Signalled when the machine ends or changes its phase, and when its last worker rests.
    changed: Condvar,
    /// Readable for good once the machine has ended.
    ended_event: OwnedFd,
    is_sandboxed: bool,
}

/// Threads start new work only while the machine is running.
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    /// One caller waits for the threads to rest, and it alone ends this phase.
    Pausing,
    Paused,
    /// A snapshot is being taken. Pausing and resuming choose only what comes after it.
    Saving {
        runs_on: bool,
    },
}

#[derive(Default)]
struct Activity {
    /// The threads that may be inside `KVM_RUN`. Each leaves the list before it ends.
    vcpu_threads: Vec<Pid>,
    /// How many [`Working`] guards exist.
    workers: usize,
    phase: Phase,
    /// How many times the vCPUs have been asked for their state.
    state_requests: u64,
}

impl Activity {
    fn kick_vcpus(&self) {
        for thread in &self.vcpu_threads {
            // SAFETY: no pointer is passed. The thread is alive, as it is on the locked list.
            unsafe { libc::tgkill(libc::getpid(), thread.as_raw_pid(), KICK) };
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
        if activity.phase == Phase::Pausing && activity.workers == 0 {
            self.0.changed.notify_all();
        }
    }
}

/// Keeps the machine at rest for a snapshot.
#[must_use]
pub struct Saving<'a>(&'a Lifecycle);

impl Saving<'_> {
    /// Each vCPU's thread answers, unless the machine ends.
    pub fn request_vcpu_states(&self) {
        lock(&self.0.activity).state_requests += 1;
        self.0.changed.notify_all();
    }
}

impl Drop for Saving<'_> {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        let next = match activity.phase {
            Phase::Saving { runs_on: true } => Phase::Running,
            _ => Phase::Paused,
        };
        self.0.enter(&mut activity, next);
    }
}

impl Lifecycle {
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn new() -> Result<Arc<Self>> {
        Self::with_sandbox(false)
    }

    pub(super) fn with_sandbox(is_sandboxed: bool) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            outcome: OnceLock::new(),
            activity: Mutex::default(),
            changed: Condvar::new(),
            ended_event: rustix::event::eventfd(0, EventfdFlags::CLOEXEC)
                .context("create an eventfd")?,
            is_sandboxed,
        }))
    }

    /// Whether the machine's threads are to be confined.
    pub fn is_sandboxed(&self) -> bool {
        self.is_sandboxed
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

    /// Has each vCPU leave `KVM_RUN` once, before it next runs the guest.
    pub fn kick_vcpus(&self) {
        lock(&self.activity).kick_vcpus();
    }

    /// Waits while the machine is paused. Gives `None` once it has ended.
    ///
    /// A thread holds one guard at most, and drops it before it waits for more to do.
    pub fn work(&self) -> Option<Working<'_>> {
        let mut never_asked = u64::MAX;
        self.work_or_answer(&mut never_asked, || ())
    }

    /// As `work`, but while it waits it calls `send_state` for each request for the vCPUs' states
    /// after the first `answered`.
    pub fn work_or_answer(
        &self,
        answered: &mut u64,
        mut send_state: impl FnMut(),
    ) -> Option<Working<'_>> {
        loop {
            let mut activity = self.wait_while(lock(&self.activity), |activity| {
                let is_asked = activity.state_requests > *answered;
                activity.phase != Phase::Running && !is_asked && !self.has_ended()
            });
            if self.has_ended() {
                return None;
            }
            if activity.phase == Phase::Running {
                activity.workers += 1;
                return Some(Working(self));
            }
            drop(activity);
            *answered += 1;
            send_state();
        }
    }

    /// Returns whether all threads came to rest within `patience`. If not, the machine runs on.
    pub fn pause(&self, patience: Duration) -> bool {
        let mut activity = self.wait_while(lock(&self.activity), |it| it.phase == Phase::Pausing);
        match activity.phase {
            Phase::Running => return self.bring_to_rest(activity, patience, Phase::Paused),
            Phase::Saving { .. } => self.enter(&mut activity, Phase::Saving { runs_on: false }),
            Phase::Pausing | Phase::Paused => {}
        }
        true
    }

    /// Waits for a pause or a snapshot that is under way.
    pub fn resume(&self) {
        let mut activity = self.wait_while(lock(&self.activity), |it| it.phase == Phase::Pausing);
        if let Phase::Saving { .. } = activity.phase {
            let promised = Phase::Saving { runs_on: true };
            self.enter(&mut activity, promised);
            drop(self.wait_while(activity, |it| it.phase == promised));
        } else {
            self.enter(&mut activity, Phase::Running);
        }
    }

    /// Gives `None` if the threads did not come to rest within `patience`.
    pub fn begin_saving(&self, patience: Duration) -> Option<Saving<'_>> {
        let mut activity = self.wait_while(lock(&self.activity), |activity| {
            matches!(activity.phase, Phase::Pausing | Phase::Saving { .. })
        });
        if activity.phase == Phase::Paused {
            self.enter(&mut activity, Phase::Saving { runs_on: false });
        } else if !self.bring_to_rest(activity, patience, Phase::Saving { runs_on: true }) {
            return None;
        }
        Some(Saving(self))
    }

    /// Takes a running machine to `goal`, or returns false and leaves it running.
    fn bring_to_rest(
        &self,
        mut activity: MutexGuard<'_, Activity>,
        patience: Duration,
        goal: Phase,
    ) -> bool {
        activity.phase = Phase::Pausing;
        activity.kick_vcpus();
        let (mut activity, _) = self
            .changed
            .wait_timeout_while(activity, patience, |it| it.workers > 0)
            .unwrap_or_else(PoisonError::into_inner);
        let is_at_rest = activity.workers == 0;
        let next = if is_at_rest { goal } else { Phase::Running };
        self.enter(&mut activity, next);
        is_at_rest
    }

    fn enter(&self, activity: &mut Activity, phase: Phase) {
        activity.phase = phase;
        self.changed.notify_all();
    }

    fn wait_while<'a>(
        &self,
        activity: MutexGuard<'a, Activity>,
        condition: impl FnMut(&mut Activity) -> bool,
    ) -> MutexGuard<'a, Activity> {
        let waited = self.changed.wait_while(activity, condition);
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_paused(&self) -> bool {
        lock(&self.activity).phase != Phase::Running && !self.has_ended()
    }

    pub fn wait(&self) -> Result<Exit> {
        self.outcome.wait().clone().map_err(Error::Guest)
    }

    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>> {
        let guard = lock(&self.activity);
        drop(
            self.changed
                .wait_timeout_while(guard, timeout, |_| !self.has_ended()),
        );
        self.has_ended().then(|| self.wait()).transpose()
    }

    /// Waits until one of `fds` is ready, and then returns true, or until the machine has ended.
    pub fn poll(&self, fds: &[(BorrowedFd<'_>, PollFlags)]) -> io::Result<bool> {
        let mut fds: Vec<_> = fds
            .iter()
            .copied()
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

    /// If the machine has ended, gives its vCPUs some time to leave the guest for good.
    pub fn let_vcpus_leave(&self, patience: Duration) {
        let is_leaving = |it: &mut Activity| self.has_ended() && !it.vcpu_threads.is_empty();
        _ = self
            .changed
            .wait_timeout_while(lock(&self.activity), patience, is_leaving);
    }

    /// Runs `work`, during which a pause or the end of the machine sends this thread [`KICK`].
    pub fn kickable<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Listed<'a>(&'a Lifecycle, Pid);
        impl Drop for Listed<'_> {
            fn drop(&mut self) {
                lock(&self.0.activity)
                    .vcpu_threads
                    .retain(|&thread| thread != self.1);
                self.0.changed.notify_all();
            }
        }
        let listed = Listed(self, rustix::thread::gettid());
        lock(&self.activity).vcpu_threads.push(listed.1);
        work()
    }
}

#[cfg(test)]
mod tests;
