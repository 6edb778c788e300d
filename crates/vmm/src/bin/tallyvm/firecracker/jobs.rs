//! The requests that may wait for the host's disk. Each gets a thread while it lasts, so that the
//! API goes on answering the others.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::event::EventfdFlags;
use tallyvm::Vm;
use tallyvm_api::{Fault, Reply, Request, Settings, Update};

use super::live;
use super::reporter::Reporter;
use super::signals::{self, Blocked};

/// How long a client is left without an answer, unless its own snapshot is being written. The
/// library gives up sooner where it can, and then knows more of the cause.
const PATIENCE: Duration = Duration::from_secs(15);

type Outcome = Result<(), Fault>;

pub struct Jobs {
    running: Vec<Running>,
    /// In the order of their coming.
    waiting: VecDeque<Job>,
    /// Signalled when a thread has finished.
    event: Arc<OwnedFd>,
    /// The log and the like, which no snapshot may take the place of.
    own_files: Vec<PathBuf>,
}

struct Job {
    request: String,
    update: Update,
    /// Until it has had an answer.
    client: Option<Sender<Reply>>,
    since: Instant,
}

struct Running {
    job: Job,
    outcome: Receiver<Outcome>,
    thread: JoinHandle<()>,
    /// A snapshot's thread blocks signals while one would leave a hidden file behind. That is of
    /// use only if no other thread takes them.
    blocked: Option<Blocked>,
}

impl Jobs {
    pub fn new(own_files: Vec<PathBuf>) -> io::Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self {
            running: Vec::new(),
            waiting: VecDeque::new(),
            event: Arc::new(event),
            own_files,
        })
    }

    pub fn event(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }

    /// Whether `update` is slow itself, or must come after one that is.
    pub fn is_needed_for(&self, update: &Update) -> bool {
        live::is_slow(update) || self.conflicting_job(update).is_some()
    }

    /// Whether a running machine has been asked to pause, which may yet fail.
    pub fn is_pausing(&self) -> bool {
        let mut jobs = self.running.iter().map(|running| &running.job);
        jobs.any(|job| job.update == Update::Pause)
    }

    /// The work begins at the next [`advance`](Self::advance).
    pub fn submit(&mut self, request: &Request, update: Update) -> Receiver<Reply> {
        let (client, reply) = mpsc::channel();
        self.waiting.push_back(Job {
            request: request.to_string(),
            update,
            client: Some(client),
            since: Instant::now(),
        });
        reply
    }

    /// Answers the jobs that are done or overdue, and starts those whose turn it is. Returns how
    /// long until the next is overdue.
    pub fn advance(
        &mut self,
        vm: &Arc<Vm>,
        settings: &mut Settings,
        reporter: &mut Reporter,
    ) -> Option<Duration> {
        if !self.running.is_empty() {
            _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
        for running in mem::take(&mut self.running) {
            self.collect(running, vm, settings, reporter);
        }
        for mut job in mem::take(&mut self.waiting) {
            match self.conflicting_job(&job.update) {
                None => self.start(job, vm, settings, reporter),
                Some(conflicting_job) if job.time_left().is_zero() => {
                    let fault = Fault::new(format_args!(
                        "this has waited {PATIENCE:?} for {}, which is still under way; check that \
                         the host's disks respond, and try again",
                        conflicting_job.request
                    ));
                    job.answer(Err(fault), reporter);
                }
                Some(_) => self.waiting.push_back(job),
            }
        }
        let running = self.running.iter().filter(|it| it.can_be_overdue());
        let jobs = running.map(|running| &running.job).chain(&self.waiting);
        jobs.map(Job::time_left).min()
    }

    fn collect(
        &mut self,
        mut running: Running,
        vm: &Vm,
        settings: &mut Settings,
        reporter: &mut Reporter,
    ) {
        if let Ok(outcome) = running.outcome.try_recv() {
            _ = running.thread.join();
            return running.job.finish(outcome, vm, settings, reporter);
        }
        if running.can_be_overdue() && running.job.time_left().is_zero() {
            let fault = Fault::new(format_args!(
                "the host's disk has not answered for {PATIENCE:?}; this is still under way, and \
                 the log will tell how it ends"
            ));
            running.job.answer(Err(fault), reporter);
        }
        self.running.push(running);
    }

    fn start(
        &mut self,
        mut job: Job,
        vm: &Arc<Vm>,
        settings: &mut Settings,
        reporter: &mut Reporter,
    ) {
        job.since = Instant::now();
        if live::is_slow(&job.update) {
            let is_snapshot = matches!(job.update, Update::CreateSnapshot(_));
            let blocked = is_snapshot.then(Blocked::new);
            if let Ok((outcome, thread)) = self.spawn(vm, &job.update, blocked.clone()) {
                return self.running.push(Running {
                    job,
                    outcome,
                    thread,
                    blocked,
                });
            }
        }
        // With no room for a thread, the other clients have to wait.
        let outcome = live::do_slow_part(vm, &job.update, &self.own_files);
        job.finish(outcome, vm, settings, reporter);
    }

    fn spawn(
        &self,
        vm: &Arc<Vm>,
        update: &Update,
        blocked: Option<Blocked>,
    ) -> io::Result<(Receiver<Outcome>, JoinHandle<()>)> {
        let (report, outcome) = mpsc::channel();
        let vm = Arc::clone(vm);
        let update = update.clone();
        let own_files = self.own_files.clone();
        let event = Arc::clone(&self.event);
        let thread = thread::Builder::new()
            .name("request".into())
            .spawn(move || {
                drop(blocked);
                let work = AssertUnwindSafe(|| live::do_slow_part(&vm, &update, &own_files));
                let panicked = |_| Err(Fault::new("tallyvm has panicked; please report it"));
                _ = report.send(panic::catch_unwind(work).unwrap_or_else(panicked));
                _ = rustix::io::write(event, &1_u64.to_ne_bytes());
            })?;
        Ok((outcome, thread))
    }

    /// If a snapshot is being written, has `signal` end the process at a moment that suits it.
    pub fn interrupt(self, signal: c_int) {
        for running in self.running {
            if running.blocked.is_some() {
                signals::die_through(running.thread, signal);
            }
        }
    }

    /// A job that has to be done before `update`.
    fn conflicting_job(&self, update: &Update) -> Option<&Job> {
        let running = self.running.iter().map(|running| &running.job);
        let mut jobs = running.chain(&self.waiting);
        jobs.find(|job| must_take_turns(&job.update, update))
    }
}

impl Running {
    /// A large snapshot rightly takes minutes.
    fn can_be_overdue(&self) -> bool {
        self.job.client.is_some() && !matches!(self.job.update, Update::CreateSnapshot(_))
    }
}

impl Job {
    fn time_left(&self) -> Duration {
        PATIENCE.saturating_sub(self.since.elapsed())
    }

    fn finish(
        mut self,
        outcome: Outcome,
        vm: &Vm,
        settings: &mut Settings,
        reporter: &mut Reporter,
    ) {
        let update = self.update.clone();
        let reply =
            outcome.and_then(|()| live::complete(vm, update, self.since, settings, reporter));
        self.answer(reply, reporter);
    }

    fn answer(&mut self, reply: Reply, reporter: &Reporter) {
        reporter.log_reply(&self.request, &reply);
        if let Some(client) = self.client.take() {
            _ = client.send(reply);
        }
    }
}

fn must_take_turns(first: &Update, second: &Update) -> bool {
    use Update::{CreateSnapshot, Drive, FlushMetrics, GetBalloonStatistics, Pause, Resume};
    match (first, second) {
        (_, FlushMetrics | GetBalloonStatistics) => false,
        (CreateSnapshot(_), _) | (_, CreateSnapshot(_)) => true,
        (Pause | Resume, Pause | Resume) => true,
        (Drive(first), Drive(second)) => first.drive_id == second.drive_id,
        _ => false,
    }
}
