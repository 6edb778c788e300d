//! Observing a guest from outside: what all its vCPUs share.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::VmFd;
use tallyvm_observe::{Event, Memory, Observer, Report};

use super::ram::Ram;
use crate::arch::x86::watch;
use crate::arch::x86::watch_ring::{Record, Ring, Support};
use crate::error::{Error, Result};
use crate::memory::GuestRam;
use crate::sys::lock;

/// About 100 Hz, but out of step with a guest's own tick.
pub const SAMPLE_PERIOD: Duration = Duration::from_micros(10_100);

/// How closely [`Vm::observe`](crate::Vm::observe) watches a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Only samples, which cost next to nothing. A process is seen only if a sample meets it.
    Samples,
    /// Every system call too, at the cost of a VM exit for each. Meanwhile the guest's hardware
    /// breakpoints have no effect, and its PMIs cost more.
    Syscalls,
}

pub struct Attached {
    scope: Scope,
    pub observer: Observer,
    /// By vCPU, if the host's kernel has them.
    rings: BTreeMap<usize, Ring>,
    /// The observer's generation when the rings were last told to defer nothing.
    generation: u64,
    /// Room for merging the rings' records, each with its vCPU.
    late: Vec<(usize, Record)>,
    /// Why a vCPU could not take part.
    failure: Option<String>,
}

impl Attached {
    pub fn add_ring(&mut self, vcpu: usize, ring: Ring, support: Support) {
        // The vCPU may have been following an earlier observer.
        if self.scope != Scope::Syscalls {
            return;
        }
        self.rings.insert(vcpu, ring);
        if support.has_switches() {
            self.observer.expect_switches();
        }
    }

    pub fn record(&mut self, memory: &dyn Memory, event: &Event) {
        self.catch_up();
        self.observer.record(memory, event);
        self.follow_generation();
    }

    /// Has the further calls of this address space go to the vCPU's ring, if they can wait.
    pub fn defer(&mut self, vcpu: usize, cr3: u64) {
        if let Some(ring) = self.rings.get_mut(&vcpu)
            && self.observer.can_wait_for(cr3)
        {
            ring.defer(cr3);
        }
    }

    fn report(&mut self, memory: &dyn Memory) -> Report {
        self.catch_up();
        let report = self.observer.report(memory);
        self.follow_generation();
        report
    }

    /// It reads every ring, because a thread may have made its last calls on another vCPU.
    fn catch_up(&mut self) {
        if self.rings.is_empty() {
            return;
        }
        for (&vcpu, ring) in &mut self.rings {
            ring.take_records(|record| self.late.push((vcpu, record)));
            self.observer.count_dropped_switches(ring.take_dropped());
        }
        self.late.sort_by_key(|(_, record)| record.tsc);
        for (vcpu, record) in self.late.drain(..) {
            match record.caller() {
                Some(caller) => self
                    .observer
                    .record_late(&caller, record.number, record.arguments),
                None => self.observer.record_switch(vcpu, record.cr3),
            }
        }
    }

    /// A root that was deferred may now go to a new process, which must be seen at once.
    fn follow_generation(&mut self) {
        if self.generation != self.observer.generation() {
            self.generation = self.observer.generation();
            self.rings.values_mut().for_each(Ring::defer_nothing);
        }
    }
}

/// A machine's observer, if it has one at the moment.
pub struct Observation {
    pub memory: Ram,
    pub ring_support: Option<Support>,
    attached: Mutex<Option<Attached>>,
    /// Held while attaching or detaching, which waits for KVM and must not hold up the vCPUs.
    changing: Mutex<()>,
    /// How often that has been done.
    changes: AtomicU64,
}

impl Observation {
    pub fn new(vm: &VmFd, memory: &GuestRam) -> Arc<Self> {
        Arc::new(Self {
            memory: Ram::new(memory),
            ring_support: Support::of(vm),
            attached: Mutex::default(),
            changing: Mutex::default(),
            changes: AtomicU64::default(),
        })
    }

    pub fn scope(&self) -> Option<Scope> {
        lock(&self.attached).as_ref().map(|attached| attached.scope)
    }

    /// Starts afresh, or stops. Each vCPU follows after its next kick.
    pub fn set_scope(&self, vm: &VmFd, scope: Option<Scope>) -> Result<()> {
        let _changing = lock(&self.changing);
        let traces_syscalls = scope == Some(Scope::Syscalls);
        if traces_syscalls != (self.scope() == Some(Scope::Syscalls)) {
            watch::intercept_syscall_entry(vm, traces_syscalls)?;
        }
        let mut attached = lock(&self.attached);
        *attached = scope.map(|scope| Attached {
            scope,
            observer: Observer::new(SAMPLE_PERIOD, traces_syscalls),
            rings: BTreeMap::new(),
            generation: 0,
            late: Vec::new(),
            failure: None,
        });
        self.changes.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::SeqCst)
    }

    /// Does nothing if the guest is not being observed.
    pub fn with<T>(&self, work: impl FnOnce(&mut Attached) -> T) -> Option<T> {
        lock(&self.attached).as_mut().map(work)
    }

    pub fn report(&self) -> Result<Option<Report>> {
        let kernel = self.with(|it| it.observer.unread_kernel()).flatten();
        if let Some(symbols) = kernel.and_then(|it| it.read_symbols(&self.memory)) {
            self.with(|it| it.observer.name_kernel(symbols));
        }
        let report = self.with(|attached| match &attached.failure {
            Some(failure) => Err(Error::Guest(format!("cannot observe the guest: {failure}"))),
            None => Ok(attached.report(&self.memory)),
        });
        report.transpose()
    }

    /// The guest runs on. Whoever asks for a report is told.
    pub fn note_failure(&self, error: &Error) {
        self.with(|it| it.failure = Some(error.to_string()));
    }
}
