//! How a machine ends, and how its threads learn of it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::Pid;
use vmm_sys_util::signal::SIGRTMIN;

use crate::error::{Context, Error, Result};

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
    /// The threads that may be inside `KVM_RUN`. Each leaves the list before it ends.
    vcpu_threads: Mutex<Vec<Pid>>,
    ended: Condvar,
    /// Readable for good once the machine has ended.
    ended_event: OwnedFd,
}

impl Lifecycle {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            outcome: OnceLock::new(),
            vcpu_threads: Mutex::default(),
            ended: Condvar::new(),
            ended_event: rustix::event::eventfd(0, EventfdFlags::CLOEXEC)
                .context("create an eventfd")?,
        }))
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn end(&self, outcome: Result<Exit>) {
        let vcpu_threads = lock(&self.vcpu_threads);
        if self.outcome.set(outcome.map_err(|e| e.to_string())).is_ok() {
            for thread in vcpu_threads.iter() {
                // SAFETY: no pointer is passed. The thread is alive, as it is on the locked list.
                unsafe { libc::tgkill(libc::getpid(), thread.as_raw_pid(), SIGRTMIN()) };
            }
            _ = rustix::io::write(&self.ended_event, &1_u64.to_ne_bytes());
            self.ended.notify_all();
        }
    }

    pub fn wait(&self) -> Result<Exit> {
        self.outcome.wait().clone().map_err(Error::Guest)
    }

    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>> {
        let guard = lock(&self.vcpu_threads);
        drop((self.ended).wait_timeout_while(guard, timeout, |_| !self.has_ended()));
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

    /// Runs `work`, during which the end of the machine sends this thread `SIGRTMIN`.
    pub fn kickable<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Listed<'a>(&'a Lifecycle, Pid);
        impl Drop for Listed<'_> {
            fn drop(&mut self) {
                lock(&self.0.vcpu_threads).retain(|&thread| thread != self.1);
            }
        }
        let listed = Listed(self, rustix::thread::gettid());
        lock(&self.vcpu_threads).push(listed.1);
        work()
    }
}

/// A machine's threads. Dropping them ends the machine and waits for them.
pub struct Threads {
    pub lifecycle: Arc<Lifecycle>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    pub fn new() -> Result<Self> {
        Ok(Self {
            lifecycle: Lifecycle::new()?,
            handles: Vec::new(),
        })
    }

    /// Starts a thread whose failure or panic ends the machine.
    pub fn spawn(
        &mut self,
        name: String,
        work: impl FnOnce(&Lifecycle) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let lifecycle = Arc::clone(&self.lifecycle);
        let handle = thread::Builder::new().name(name.clone()).spawn(move || {
            let result = panic::catch_unwind(AssertUnwindSafe(|| work(&lifecycle)))
                .unwrap_or_else(|_| Err(Error::Guest(format!("the {name} thread panicked"))));
            if let Err(error) = result {
                lifecycle.end(Err(error));
            }
        });
        self.handles.push(handle.context("start a thread")?);
        Ok(())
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
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
