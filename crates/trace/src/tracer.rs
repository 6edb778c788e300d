//! The two tracers.

use std::panic::{self, AssertUnwindSafe};

use crate::calibration::{STRIDE, calibrate};
use crate::error::Error;
use crate::event::{Event, View};
use crate::stitch::kernel::Handler;
use crate::stitch::{cut, kernel, user};
use crate::trace::{MAX_BRANCHES, Scope, Trace};
use crate::trampoline::Target;

/// Traces of system calls take turns at this many periods, so that a second try is interrupted elsewhere.
const PERIODS: u64 = 4;

/// Traces function calls in user mode, on the thread that made it.
#[derive(Debug)]
pub struct CallTracer {
    event: Event,
    capacity: usize,
}

impl CallTracer {
    /// Makes a tracer whose traces hold up to `capacity` branches.
    pub fn new(capacity: usize) -> Result<Self, Error> {
        let event = Event::open(View::User, samples_for(capacity, user::PERIOD)?)?;
        Ok(Self { event, capacity })
    }

    /// Runs `work`, and returns its value and its trace. The trace also has a few branches that the
    /// compiler adds before and after `work`. They are the same on each run.
    pub fn run<T>(&mut self, work: impl FnOnce() -> T) -> Result<(T, Trace), Error> {
        extern "C" fn enter<F: FnMut()>(work: &mut F) {
            work();
        }
        fn addresses<F: FnMut()>(work: &mut F) -> (*const (), usize) {
            (
                enter::<F> as _,
                std::ptr::from_mut(work).expose_provenance(),
            )
        }

        let mut work = Some(work);
        let mut outcome = None;
        let mut once = || outcome = work.take().map(AssertUnwindSafe).map(panic::catch_unwind);
        let (function, argument) = addresses(&mut once);
        // SAFETY: `enter` takes this argument, which outlives the call, and a panic is caught in it.
        let (_, trace) = unsafe { self.call(function, [argument, 0, 0, 0, 0, 0]) }?;
        match outcome {
            Some(Ok(value)) => Ok((value, trace)),
            Some(Err(payload)) => panic::resume_unwind(payload),
            None => unreachable!("a call that succeeds has run its function"),
        }
    }

    /// Calls `function`, and returns its value and its trace. The first branch is the call, and the
    /// last one the return.
    ///
    /// # Safety
    ///
    /// `function` must follow the C ABI, take up to six integers or pointers, be sound to call with
    /// `arguments`, and return once, without unwinding.
    pub unsafe fn call(
        &mut self,
        function: *const (),
        arguments: [usize; 6],
    ) -> Result<(usize, Trace), Error> {
        let scope = Scope::Call;
        let target = Target {
            scope,
            entry: function.expose_provenance() as i64,
            arguments,
        };
        // SAFETY: The caller vouches for the function.
        let run = unsafe { self.event.run(target, user::PERIOD) }?;
        let pieces = user::stitch(&run.recording.samples);
        let ending = run.recording.disturbance;
        let trace = cut(scope, &pieces, &run.landmarks, ending, self.capacity);
        Ok((run.value, trace))
    }
}

/// Traces system calls in the kernel, on the thread that made it.
#[derive(Debug)]
pub struct SyscallTracer {
    event: Event,
    capacity: usize,
    period: u64,
    handler: Handler,
    /// How much shorter the next trace's period is.
    shortening: u64,
}

impl SyscallTracer {
    /// Makes a tracer whose traces hold up to `capacity` branches. This takes some trial runs to
    /// measure the kernel's interrupt handler, so reuse one tracer for many traces.
    pub fn new(capacity: usize) -> Result<Self, Error> {
        let event = Event::open(View::Raw, samples_for(capacity, STRIDE as u64 - PERIODS)?)?;
        let (period, handler) = calibrate()?;
        Ok(Self {
            event,
            capacity,
            period,
            handler,
            shortening: 0,
        })
    }

    /// Makes a system call, and returns its raw result and its trace. An error is returned as a negated
    /// `errno`. The first branch is the `SYSCALL`, and the last one the return to user mode.
    ///
    /// # Safety
    ///
    /// The call must be sound with these arguments, and return once, unlike `fork` or `execve`.
    pub unsafe fn syscall(
        &mut self,
        number: libc::c_long,
        arguments: [usize; 6],
    ) -> Result<(isize, Trace), Error> {
        let scope = Scope::Syscall;
        let target = Target {
            scope,
            entry: number,
            arguments,
        };
        let period = self.period - self.shortening;
        self.shortening = (self.shortening + 1) % PERIODS;
        // SAFETY: The caller vouches for the call.
        let run = unsafe { self.event.run(target, period) }?;
        let pieces = kernel::stitch(&run.recording.samples, &self.handler);
        let ending = run.recording.disturbance;
        let trace = cut(scope, &pieces, &run.landmarks, ending, self.capacity);
        Ok((run.value.cast_signed(), trace))
    }
}

/// Returns how many samples it takes to record `capacity` branches, `stride` at a time.
fn samples_for(capacity: usize, stride: u64) -> Result<usize, Error> {
    /// The trampoline takes samples too, as does the kernel while it enables and disables the event.
    const SPARE: usize = 64;

    match usize::try_from(stride) {
        Ok(stride) if (1..=MAX_BRANCHES).contains(&capacity) => Ok(capacity / stride + SPARE),
        _ => Err(Error::Capacity(capacity)),
    }
}
