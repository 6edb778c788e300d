//! The time from a counter's overflow to its handler.

use std::arch::asm;
use std::os::fd::AsRawFd;
use std::{io, ptr};

use anyhow::{Context, Result, ensure};
use perf_event_open_sys::bindings::{
    DISABLE, ENABLE, PERF_RECORD_SAMPLE, PERF_SAMPLE_TIME, PERIOD as SET_PERIOD,
    perf_event_mmap_page,
};
use tallyvm_guest_tests::pmu::event::{BRANCHES, Event, Target, attributes};

use super::Benchmark;
use crate::figure::{Figure, Quantity, Sample, percentile};
use crate::gauge::{Gauge, cycles};

const TABLE: &str = "From overflow to sample";
const PMIS: usize = 1000;
const PERIOD: usize = 1000;
/// Long enough for the PMI's skid, and too short for a second one.
const ITERATIONS: usize = 1900;
const PAGE_SIZE: usize = 4096;
/// The header page, and room for all samples.
const RING_SIZE: usize = (1 + 8) * PAGE_SIZE;
const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC_RAW;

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
    attributes.clockid = CLOCK;
    attributes.sample_type = PERF_SAMPLE_TIME.into();
    attributes.__bindgen_anon_1.sample_period = PERIOD as u64;
    let event = Event::open(attributes, Target::Thread(0))?;
    let mut ring = Ring::of(&event).context("cannot map perf's samples")?;

    let mut times = [0; ITERATIONS];
    let mut trial = || {
        let before = both_clocks();
        note_times(&event, &mut times);
        let after = both_clocks();
        let rate = (after.1 - before.1) / (after.0 - before.0);
        let handled = before.1 + (ring.only_sample()? as f64 - before.0) * rate;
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

/// Counts a whole period afresh while it fills `times`, with no other user-mode branch before.
fn note_times(event: &Event, times: &mut [u64; ITERATIONS]) {
    let descriptor = event.file().as_raw_fd();
    // SAFETY: The requests read only the period. The loop writes only `times` and the registers named.
    unsafe {
        libc::ioctl(descriptor, SET_PERIOD.into(), &(PERIOD as u64));
        asm!(
            "syscall",
            "2:", "rdtsc", "mov [r8], eax", "mov [r8 + 4], edx", "add r8, 8", "dec r9", "jnz 2b",
            inout("rax") libc::SYS_ioctl => _, in("rdi") descriptor, in("rsi") ENABLE,
            inout("rdx") 0 => _, inout("r8") times.as_mut_ptr() => _, inout("r9") ITERATIONS => _,
            out("rcx") _, out("r11") _, options(nostack),
        );
        libc::ioctl(descriptor, DISABLE.into(), 0);
    }
}

/// One moment, by the samples' clock and in cycles.
fn both_clocks() -> (f64, f64) {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    let reading = |_| {
        let start = cycles();
        // SAFETY: The call writes only `time`.
        unsafe { libc::clock_gettime(CLOCK, &mut time) };
        (cycles() - start, start, time)
    };
    // The quickest was not interrupted.
    let quickest = (0..3).map(reading).min_by_key(|(length, ..)| *length);
    let (length, start, time) = quickest.expect("there are readings");
    (
        time.tv_sec as f64 * 1e9 + time.tv_nsec as f64,
        (start + length / 2) as f64,
    )
}

/// An event's samples. The mapping lasts as long as the probe.
struct Ring {
    start: *const u8,
    read: usize,
}

impl Ring {
    fn of(event: &Event) -> io::Result<Self> {
        let (file, flags) = (event.file().as_raw_fd(), libc::MAP_SHARED);
        // SAFETY: The kernel chooses an address that is not in use.
        match unsafe { libc::mmap(ptr::null_mut(), RING_SIZE, libc::PROT_READ, flags, file, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self {
                start: start.cast(),
                read: 0,
            }),
        }
    }

    /// The time of the one sample since the last call.
    fn only_sample(&mut self) -> Result<u64> {
        type Record = [u64; 2];
        const { assert!((PMIS + 2) * size_of::<Record>() <= RING_SIZE - PAGE_SIZE) };
        // SAFETY: Both are aligned and within the mapping, and the event is disabled.
        let (head, [header, time]) = unsafe {
            let page = self.start.cast::<perf_event_mmap_page>();
            let record = self.start.add(PAGE_SIZE + self.read).cast::<Record>();
            (
                (&raw const (*page).data_head).read_volatile(),
                record.read_volatile(),
            )
        };
        self.read += size_of::<Record>();
        ensure!(
            head == self.read as u64
                && header & u64::from(u32::MAX) == u64::from(PERF_RECORD_SAMPLE),
            "an overflow did not give exactly one sample"
        );
        Ok(time)
    }
}
