//! The time from a counter's overflow to its handler.

use std::arch::asm;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail};
use perf_event_open_sys::bindings as perf;
use rustix::ioctl::{NoArg, Opcode, Setter, ioctl};
use rustix::time::{ClockId, clock_gettime};
use tallyvm_guest_tests::pmu::event::{BRANCHES, Event, Target, attributes};
use tallyvm_trace::Ring;

use super::Benchmark;
use crate::figure::{Figure, Quantity, Sample, percentile};
use crate::gauge::{Gauge, cycles};

const TABLE: &str = "From overflow to sample";
const PMIS: usize = 1000;
const PERIOD: usize = 1000;
/// The loop is long enough for the PMI's skid, and too short for a second PMI.
const ITERATIONS: usize = 1900;
/// The kernel raises a wake-up interrupt for each half of a ring, so all the samples fit in less.
const RING_SIZE: usize = 32 << 10;
const CLOCK: ClockId = ClockId::MonotonicRaw;

pub const BENCHMARK: Benchmark = Benchmark {
    title: "A PMI's latency",
    method: "A loop with one branch notes the time of each iteration, so the time at which a counter of \
        branches overflows is known. The end is the time that the kernel's handler gives the sample. \
        The rows are the distribution of 1,000 PMIs.",
    ..Benchmark::new("latency", measure)
};

fn measure(_: &Gauge) -> Result<Vec<Figure>> {
    let mut attributes = attributes(BRANCHES);
    attributes.set_exclude_kernel(1);
    attributes.set_use_clockid(1);
    attributes.clockid = CLOCK as libc::clockid_t;
    attributes.sample_type = perf::PERF_SAMPLE_TIME.into();
    attributes.__bindgen_anon_1.sample_period = PERIOD as u64;
    let event = Event::open(attributes, Target::Thread(0))?;
    // SAFETY: The event is new, so nothing else reads its ring.
    let ring = unsafe { Ring::map(event.file(), RING_SIZE) };
    let mut ring = ring.context("cannot map perf's samples")?;

    let mut times = [0; ITERATIONS];
    let mut trial = || -> Result<f64> {
        let before = Moment::now();
        note_times(&event, &mut times)?;
        let after = Moment::now();
        let rate = (after.cycles - before.cycles) / (after.nanoseconds - before.nanoseconds);
        let sampled = only_sample(&mut ring)? as f64;
        let handled = before.cycles + (sampled - before.nanoseconds) * rate;
        Ok(handled - times[PERIOD - 1] as f64)
    };
    trial()?;
    let mut latencies = (0..PMIS).map(|_| trial()).collect::<Result<Vec<_>>>()?;
    latencies.sort_by(f64::total_cmp);
    let ranks = [
        ("least", 0),
        ("median", 50),
        ("90%", 90),
        ("99%", 99),
        ("most", 100),
    ];
    let figure = |(row, rank)| {
        let latency = Sample::default().with(Quantity::Cycles, percentile(&latencies, rank));
        Figure::new(TABLE, row, [latency])
    };
    Ok(ranks.map(figure).into())
}

/// Starts a new period, and fills `times` with the time of each iteration of a loop.
///
/// The event is enabled from assembly, so that the loop's branch is the first that it counts.
fn note_times(event: &Event, times: &mut [u64; ITERATIONS]) -> Result<()> {
    const SET_PERIOD: Opcode = perf::PERIOD as Opcode;
    const DISABLE: Opcode = perf::DISABLE as Opcode;

    let file = event.file();
    // SAFETY: The file is a perf event, and this request only reads a `u64`.
    unsafe { ioctl(file, Setter::<SET_PERIOD, u64>::new(PERIOD as u64)) }?;
    // SAFETY: The request takes no pointer. The loop writes only `times` and the registers named.
    unsafe {
        asm!(
            "syscall",
            "2:", "rdtsc", "mov [r8], eax", "mov [r8 + 4], edx", "add r8, 8", "dec r9", "jnz 2b",
            inout("rax") libc::SYS_ioctl => _, in("rdi") file.as_raw_fd(), in("rsi") perf::ENABLE,
            inout("rdx") 0 => _, inout("r8") times.as_mut_ptr() => _, inout("r9") ITERATIONS => _,
            out("rcx") _, out("r11") _, options(nostack),
        );
    }
    // SAFETY: The file is a perf event, and this request takes no pointer.
    unsafe { ioctl(file, NoArg::<DISABLE>::new()) }?;
    Ok(())
}

/// One moment, both by the samples' clock and by the time stamp counter.
struct Moment {
    nanoseconds: f64,
    cycles: f64,
}

impl Moment {
    fn now() -> Self {
        let reading = |_| {
            let start = cycles();
            let time = clock_gettime(CLOCK);
            (cycles() - start, start, time)
        };
        // The quickest reading was not interrupted.
        let quickest = (0..3).map(reading).min_by_key(|(length, ..)| *length);
        let (length, start, time) = quickest.expect("there are readings");
        Self {
            nanoseconds: time.tv_sec as f64 * 1e9 + time.tv_nsec as f64,
            cycles: (start + length / 2) as f64,
        }
    }
}

/// Returns the time of the one sample that the ring has received since the last call.
fn only_sample(ring: &mut Ring) -> Result<u64> {
    let bytes = ring.drain();
    let record_type = perf::PERF_RECORD_SAMPLE.to_ne_bytes();
    match bytes.as_chunks().0 {
        [header, time] if header.starts_with(&record_type) => Ok(u64::from_ne_bytes(*time)),
        _ => bail!("an overflow did not give exactly one sample"),
    }
}
