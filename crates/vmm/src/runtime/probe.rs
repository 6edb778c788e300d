//! One vCPU's part in observing its guest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvm_bindings::kvm_debug_exit_arch;
use kvm_ioctls::VcpuFd;
use tallyvm_observe::{Callers, Event, Memory, Observer, Registers};

use super::lifecycle::KICK;
use super::observation::{Observation, SAMPLE_PERIOD, Scope};
use crate::arch::x86::watch::{self, Syscall};
use crate::arch::x86::watch_ring::{self, Ring};
use crate::error::{Context, Result};
use crate::sys::ThreadTimer;

/// A sample that is this late has waited for a pause, or for a stopped process.
const MAX_LATENESS: Duration = Duration::from_millis(500);

/// Only the vCPU's thread uses it.
pub struct Probe {
    observation: Arc<Observation>,
    index: usize,
    changes_followed: u64,
    has_breakpoint: bool,
    /// It is `None` until it has been looked for.
    callers: Option<Option<Callers>>,
    /// With the time of its next signal.
    timer: Option<(ThreadTimer, Instant)>,
}

impl Probe {
    pub fn new(observation: &Arc<Observation>, index: usize) -> Self {
        Self {
            observation: Arc::clone(observation),
            index,
            changes_followed: 0,
            has_breakpoint: false,
            callers: None,
            timer: None,
        }
    }

    /// Attaches or detaches, if that has been asked for.
    pub fn follow(&mut self, vcpu: &mut VcpuFd) {
        let changes = self.observation.changes();
        if changes != self.changes_followed {
            self.changes_followed = changes;
            if let Err(error) = self.set_scope(vcpu, self.observation.scope()) {
                self.observation.note_failure(&error);
            }
        }
    }

    fn set_scope(&mut self, vcpu: &mut VcpuFd, scope: Option<Scope>) -> Result<()> {
        self.timer = None;
        self.callers = None;
        // It comes first, because a breakpoint that is hit without it would wreck the registers.
        watch::share_registers(vcpu, scope.is_some() || self.has_breakpoint);
        let wants_breakpoint = scope == Some(Scope::Syscalls);
        if wants_breakpoint || self.has_breakpoint {
            watch::break_on_syscalls(vcpu, wants_breakpoint)?;
            self.has_breakpoint = wants_breakpoint;
            match self.observation.ring_support {
                Some(support) if wants_breakpoint => {
                    let ring = Ring::start_recording(vcpu, support)?;
                    self.observation
                        .with(|it| it.add_ring(self.index, ring, support));
                }
                Some(_) => watch_ring::stop_recording(vcpu)?,
                None => {}
            }
        }
        watch::share_registers(vcpu, scope.is_some());
        if scope.is_some() {
            let due = Instant::now() + SAMPLE_PERIOD;
            let timer = ThreadTimer::start(KICK, SAMPLE_PERIOD).context("start a timer")?;
            self.timer = Some((timer, due));
        }
        Ok(())
    }

    /// After a kick: takes a sample and returns true, if that is what the kick was for.
    pub fn sample(&mut self, vcpu: &mut VcpuFd) -> bool {
        let Some((_, due)) = &mut self.timer else {
            return false;
        };
        let Some(lateness) = Instant::now().checked_duration_since(*due) else {
            return false;
        };
        // A vCPU that the host did not run has had no time to account for.
        let missed = lateness.as_nanos() / SAMPLE_PERIOD.as_nanos();
        *due += SAMPLE_PERIOD * u32::try_from(missed + 1).unwrap_or(u32::MAX);
        if lateness > MAX_LATENESS {
            return false;
        }
        match watch::sample(vcpu) {
            Ok(event) => {
                let memory = &self.observation.memory;
                self.observation.with(|it| it.record(memory, &event));
            }
            Err(error) => self.observation.note_failure(&error),
        }
        true
    }

    pub fn handle_debug_exit(
        &mut self,
        vcpu: &mut VcpuFd,
        exit: &kvm_debug_exit_arch,
    ) -> Result<()> {
        let observation = &self.observation;
        let Some(call) = watch::finish_debug_exit(vcpu, &observation.memory, exit)? else {
            return Ok(());
        };
        let memory = &observation.memory;
        let recorded = observation.with(|attached| {
            // What is known of the callers holds only for the observer that this vCPU has followed.
            if observation.changes() != self.changes_followed {
                self.callers = None;
            }
            let registers = identify(&mut self.callers, vcpu, memory, &attached.observer, &call)?;
            let activity = call.activity;
            let generation = attached.observer.generation();
            attached.record(
                memory,
                &Event {
                    registers,
                    activity,
                },
            );
            // Otherwise the call may be one that gives its root up.
            let is_ordinary = attached.observer.generation() == generation;
            if let Some(registers) = registers.filter(|_| is_ordinary) {
                attached.defer(self.index, registers.cr3);
            }
            Ok(())
        });
        recorded.unwrap_or(Ok(()))
    }

    /// Completes the guest's write to LSTAR, the only MSR that comes to the VMM.
    pub fn move_syscall_entry(&mut self, vcpu: &mut VcpuFd, address: u64) -> Result<()> {
        let is_accepted = watch::set_syscall_entry(vcpu, address)?;
        vcpu.get_kvm_run().__bindgen_anon_1.msr.error = (!is_accepted).into();
        self.callers = None;
        if self.has_breakpoint {
            watch::break_on_syscalls(vcpu, true)?;
        }
        Ok(())
    }
}

/// Asks KVM only about a thread that is new to this vCPU, if the guest is Linux.
fn identify(
    callers: &mut Option<Option<Callers>>,
    vcpu: &VcpuFd,
    memory: &dyn Memory,
    observer: &Observer,
    call: &Syscall,
) -> Result<Option<Registers>> {
    let stack_pointer = call.stack_pointer;
    if let Some(Some(callers)) = callers
        && let Some(caller) = callers.current(memory, stack_pointer)
    {
        if let Some(registers) = callers.recall(caller, observer.generation()) {
            return Ok(Some(Registers {
                stack_pointer,
                ..registers
            }));
        }
        let registers = watch::identify(vcpu, stack_pointer)?;
        if let Some(registers) = registers {
            callers.remember(caller, observer.generation(), registers);
        }
        return Ok(registers);
    }
    let registers = watch::identify(vcpu, stack_pointer)?;
    if let (None, Some(registers), true) = (&callers, &registers, observer.is_linux()) {
        let gs_base = watch::kernel_gs_base(vcpu)?;
        *callers = Some(Callers::locate(memory, registers, call.entry, gs_base));
    }
    Ok(registers)
}
