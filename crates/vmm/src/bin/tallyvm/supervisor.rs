//! Watches the work on a machine for a timeout or a signal, and winds it down.
//!
//! The work has a thread of its own, because it may be stuck in a write that nobody reads.

use std::ffi::c_int;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{panic, thread};

use rustix::event::{PollFd, PollFlags, Timespec};
use tallyvm::{Error, Result, Signaller};

use crate::exit_code::TIMED_OUT;
use crate::notify::notify;
use crate::signals::{self, HeldSignals, Request};
use crate::terminal;

/// `timeout` and `sudo` can each pass one signal on twice.
const ECHO: Duration = Duration::from_secs(1);
/// How long a program has to act on a signal.
const GRACE: Duration = Duration::from_secs(5);
/// How long a guest has to report a killed program.
const TIME_TO_REPORT: Duration = Duration::from_secs(10);
/// How long the results may then take to name and to write.
const TIME_TO_WRITE: Duration = Duration::from_secs(120);
/// How often to wake work that waits for a reader.
const WAKING_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Timeout,
    Signal(c_int),
}

impl Cause {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Timeout => TIMED_OUT,
            Self::Signal(signal) => (128 + signal).try_into().unwrap_or(u8::MAX),
        }
    }
}

/// What the work is, which decides what is worth waiting for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// There is no program to pass a signal to.
    Console,
    /// The program gets signals. After a timeout it has nothing more to give.
    Program,
    /// What has been measured is wanted however the program ends.
    Measurement,
}

/// What the supervisor and the work tell each other.
pub struct Progress {
    pub signaller: Signaller,
    /// Why the work is to end early.
    pub cause: OnceLock<Cause>,
    pub is_program_running: AtomicBool,
    /// Nobody reads the program's output, and it must not hold up the results.
    pub is_output_abandoned: AtomicBool,
}

pub struct Supervisor {
    pub progress: Arc<Progress>,
    signals: HeldSignals,
    /// Hangs up when the work is over.
    finished: PipeReader,
    unfinished: Option<PipeWriter>,
}

#[derive(PartialEq)]
enum Event {
    Finished,
    Signal(c_int),
    Elapsed,
}

impl Supervisor {
    /// Must come before any other thread, and before the sandbox.
    pub fn new(purpose: Purpose) -> Result<Self> {
        let explain = |cause| {
            Error::Config(format!(
                "cannot watch for signals: {cause}; raise the limit on open files (ulimit -n)"
            ))
        };
        let (finished, unfinished) = io::pipe().map_err(explain)?;
        Ok(Self {
            progress: Arc::new(Progress {
                signaller: Signaller::new()?,
                cause: OnceLock::new(),
                is_program_running: AtomicBool::new(false),
                is_output_abandoned: AtomicBool::new(false),
            }),
            signals: HeldSignals::new(purpose != Purpose::Console).map_err(explain)?,
            finished,
            unfinished: Some(unfinished),
        })
    }

    /// Gives the cause if the work has had to be left behind.
    pub fn run<T: Send + 'static>(
        &mut self,
        purpose: Purpose,
        timeout: Option<Duration>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Result<T, Cause>> {
        let unfinished = self.unfinished.take();
        let worker = thread::Builder::new().name("work".into()).spawn(move || {
            let _unfinished = unfinished;
            work()
        });
        let worker = worker.map_err(|cause| {
            Error::Config(format!(
                "cannot start a thread: {cause}; raise the limit on threads (ulimit -u, or the \
                 cgroup's pids.max) or on memory (ulimit -v)"
            ))
        })?;
        let cause = match self.wait(timeout.unwrap_or(Duration::MAX)) {
            Event::Finished => None,
            Event::Signal(signal) => Some(Cause::Signal(signal)),
            Event::Elapsed => Some(Cause::Timeout),
        };
        if let Some(cause) = cause {
            self.progress.cause.get_or_init(|| cause);
            let has_finished = match (purpose, cause) {
                (Purpose::Console, _) | (Purpose::Program, Cause::Timeout) => false,
                (_, Cause::Timeout) => self.kill(&worker),
                (_, Cause::Signal(signal)) => self.pass_on(signal) || self.kill(&worker),
            };
            if !has_finished {
                return Ok(Err(cause));
            }
        }
        let result = worker.join();
        result.unwrap_or_else(|it| panic::resume_unwind(it)).map(Ok)
    }

    /// Returns whether the work has finished within the grace, and before another signal.
    fn pass_on(&mut self, signal: c_int) -> bool {
        self.progress.signaller.send(signal);
        let start = Instant::now();
        loop {
            match self.wait(GRACE.saturating_sub(start.elapsed())) {
                Event::Finished => return true,
                Event::Signal(_) if start.elapsed() < ECHO => {}
                Event::Signal(_) => return false,
                Event::Elapsed => {
                    if self.is_program_running() {
                        notify(format!(
                            "the program still runs {GRACE:?} after signal {signal}, so it is killed"
                        ));
                    }
                    return false;
                }
            }
        }
    }

    /// Returns whether the work has finished in time, and before another signal.
    fn kill<T>(&mut self, worker: &thread::JoinHandle<T>) -> bool {
        self.progress.signaller.send(libc::SIGKILL);
        let start = Instant::now();
        loop {
            match self.wait(WAKING_PERIOD) {
                Event::Finished => return true,
                Event::Signal(_) if start.elapsed() < ECHO => {}
                Event::Signal(_) => return false,
                Event::Elapsed if start.elapsed() > TIME_TO_WRITE => return false,
                Event::Elapsed if !self.is_program_running() => {}
                Event::Elapsed if start.elapsed() > TIME_TO_REPORT => return false,
                Event::Elapsed => {
                    let abandoned = &self.progress.is_output_abandoned;
                    abandoned.store(true, Ordering::SeqCst);
                    signals::wake(worker);
                }
            }
        }
    }

    fn is_program_running(&self) -> bool {
        self.progress.is_program_running.load(Ordering::SeqCst)
    }

    /// Whether there has been a timeout or a signal, during the work or since.
    pub fn is_cut_short(&mut self) -> bool {
        self.progress.cause.get().is_some() || self.take_signals().is_some()
    }

    /// Passes signals on, up to the first that asks for an end, which it returns.
    fn take_signals(&mut self) -> Option<c_int> {
        loop {
            match self.signals.take()? {
                Request::End(signal) => return Some(signal),
                Request::PassOn(signal) => self.progress.signaller.send(signal),
                Request::Resize => {
                    if let Some(size) = terminal::size() {
                        self.progress.signaller.resize(size);
                    }
                }
            }
        }
    }

    /// Gives work that was left behind a moment to remove its half-written files.
    pub fn linger(&mut self) {
        self.wait(Duration::from_millis(200));
    }

    fn wait(&mut self, limit: Duration) -> Event {
        let start = Instant::now();
        loop {
            let left = limit.saturating_sub(start.elapsed());
            let mut fds = [
                PollFd::new(&self.finished, PollFlags::IN),
                PollFd::new(&self.signals, PollFlags::IN),
            ];
            _ = rustix::event::poll(&mut fds, Timespec::try_from(left).ok().as_ref());
            if !fds[0].revents().is_empty() {
                return Event::Finished;
            }
            if let Some(signal) = self.take_signals() {
                return Event::Signal(signal);
            }
            if left.is_zero() {
                return Event::Elapsed;
            }
        }
    }
}
