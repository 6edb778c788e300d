//! Finds the period at which the running kernel's branches can be traced.
//!
//! The handler of a sampling interrupt takes more counted branches than the LBR holds, so a period
//! below 32 would never let the thread go on. The period must be the handler's branches plus
//! [`STRIDE`].

use std::arch::naked_asm;
use std::mem::MaybeUninit;

use crate::error::Error;
use crate::event::{Event, View};
use crate::sample::{Sample, is_kernel};
use crate::stitch::kernel::{Handler, overhead, resumed};
use crate::trace::Scope;
use crate::trampoline::Target;

/// How many of its own branches the thread takes between two samples. The rest of the LBR is room for skid
/// and for far branches, which are not counted.
pub const STRIDE: usize = 18;

/// The search starts at this period, which is more branches than any handler takes.
const LONGEST_PERIOD: u64 = 640;
const ATTEMPTS: usize = 4;
const TRIALS: usize = 5;
const SAMPLES_PER_TRIAL: usize = 64;

/// Returns the period, and what the handler looks like.
pub fn calibrate() -> Result<(u64, Handler), Error> {
    let mut event = Event::open(View::Decoded, SAMPLES_PER_TRIAL)?;
    // An interrupt or a preemption at the wrong moment spoils an attempt.
    for _ in 1..ATTEMPTS {
        match attempt(&mut event) {
            Err(Error::Calibration) => {}
            outcome => return outcome,
        }
    }
    attempt(&mut event)
}

fn attempt(event: &mut Event) -> Result<(u64, Handler), Error> {
    let period = find_period(event)?;
    let trials = (0..TRIALS).map(|_| trial(event, period));
    let mut trials = trials.collect::<Result<Vec<_>, _>>()?;
    trials.push(trial_in_user_mode(event, period)?);
    let pairs = || trials.iter().flat_map(|samples| samples.array_windows());

    let mut irets = Vec::from_iter(pairs().flat_map(|[a, b]| irets_between(a, b)));
    irets.sort_unstable();
    irets.dedup();
    let usual = |in_kernel: [bool; 2], repeats: bool| {
        let overheads = pairs()
            .filter(|[a, b]| [a.ip, b.ip].map(is_kernel) == in_kernel && (a.ip == b.ip) == repeats)
            .filter_map(|[a, b]| overhead(&irets, a, b, resumed(&irets, a, b)?));
        majority(overheads.collect()).ok_or(Error::Calibration)
    };
    let handler = Handler {
        overheads: [usual([false, true], false)?, usual([true, true], false)?],
        repeat: usual([false; 2], true)? - usual([false; 2], false)?,
        irets,
    };
    Ok((period, handler))
}

/// Shortens the period until a window reaches back to the handler's end. It starts long and takes
/// steps that the LBR can hold, so that the thread always makes progress.
fn find_period(event: &mut Event) -> Result<u64, Error> {
    for period in (STRIDE as u64..=LONGEST_PERIOD).rev().step_by(STRIDE) {
        let samples = trial(event, period)?;
        let shares = samples.array_windows().filter_map(|[previous, sample]| {
            let irets = Vec::from_iter(irets_between(previous, sample));
            let stride = resumed(&irets, previous, sample)?.len() as u64;
            (sample.count - previous.count).checked_sub(stride)
        });
        if let Some(share) = shares.max() {
            return Ok(share + STRIDE as u64);
        }
    }
    Err(Error::Calibration)
}

/// Samples a harmless system call, and the kernel's way into and out of the trace.
fn trial(event: &mut Event, period: u64) -> Result<Vec<Sample>, Error> {
    let mut name = MaybeUninit::<libc::utsname>::zeroed();
    let target = Target {
        scope: Scope::Syscall,
        entry: libc::SYS_uname,
        arguments: [name.as_mut_ptr().expose_provenance(), 0, 0, 0, 0, 0],
    };
    // SAFETY: The call only fills in `name`.
    Ok(unsafe { event.run(target, period) }?.recording.samples)
}

/// Samples code that stays at one address, and then code of the same rhythm that does not.
fn trial_in_user_mode(event: &mut Event, period: u64) -> Result<Vec<Sample>, Error> {
    #[unsafe(naked)]
    extern "C" fn loop_then_chain() {
        naked_asm!(
            "mov ecx, 160",
            "2: dec ecx; jnz 2b",
            ".rept 160",
            "nop; jmp 3f; int3",
            "3:",
            ".endr",
            "ret",
        )
    }

    let target = Target {
        scope: Scope::Call,
        entry: (loop_then_chain as *const ()).expose_provenance() as i64,
        arguments: [0; 6],
    };
    // SAFETY: The function takes nothing, and touches no memory.
    Ok(unsafe { event.run(target, period) }?.recording.samples)
}

fn irets_between(previous: &Sample, sample: &Sample) -> impl Iterator<Item = u64> {
    let returns = sample.irets.iter().filter(|iret| iret.to == previous.ip);
    returns.map(|iret| iret.from)
}

/// Returns the value that more than half of `values` have.
fn majority(mut values: Vec<i64>) -> Option<i64> {
    values.sort_unstable();
    let median = *values.get(values.len() / 2)?;
    let votes = values.iter().filter(|&&value| value == median).count();
    (2 * votes > values.len()).then_some(median)
}
