//! The cost of tracing a system call completely, which is behind the thesis' table 4.8.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Result, bail};
use tallyvm_trace::SyscallTracer;

use super::Benchmark;
use crate::figure::{Figure, Quantity, Sample};
use crate::gauge::Gauge;
use crate::mode::Mode;

const TRACED: &str = "One system call, traced";
const PLAIN: &str = "One system call, not traced";
const CAPACITY: usize = 10_000;
/// An interrupt in the middle of a call leaves a gap in its trace.
const TRIES: usize = 20;

pub const BENCHMARK: Benchmark = Benchmark {
    title: "Every branch of a system call, by the LBR",
    method: "tallyvm-trace's SyscallTracer, from its call to the finished trace. Only complete traces \
        count. Upstream's mediated vPMU has no LBR. The thesis gives only the effect on its fuzzer, \
        22.3% fewer system calls.",
    modes: &[Mode::BareMetal, Mode::PmuPassthrough, Mode::NmiPassthrough],
    flags: &[super::WITH_LBR],
    ..Benchmark::new("lbr", measure)
};

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let zeroes = File::open("/dev/zero")?;
    let mut buffer = [0_u8; 512];
    let address = buffer.as_mut_ptr().expose_provenance();
    let path = c"/dev/../dev/zero".as_ptr().expose_provenance();
    let calls = [
        ("getppid", libc::SYS_getppid, [0; 3]),
        (
            "read",
            libc::SYS_read,
            [zeroes.as_raw_fd().try_into()?, address, 64],
        ),
        ("stat", libc::SYS_stat, [path, address, 0]),
    ];

    let mut tracer = SyscallTracer::new(CAPACITY)?;
    let mut traced = Vec::new();
    let mut plain = Vec::new();
    for (row, number, [first, second, third]) in calls {
        let runs =
            gauge.collect(|| complete(gauge, &mut tracer, number, [first, second, third]))?;
        traced.push(Figure::new(TRACED, row, runs));
        let runs = gauge.each(1, || {
            // SAFETY: The calls read only the path, and write only the buffer.
            unsafe { libc::syscall(number, first, second, third) };
            Ok(())
        })?;
        plain.push(Figure::new(PLAIN, row, runs));
    }
    Ok([traced, plain].concat())
}

fn complete(
    gauge: &Gauge,
    tracer: &mut SyscallTracer,
    number: libc::c_long,
    [first, second, third]: [usize; 3],
) -> Result<Sample> {
    let mut last_gap = String::new();
    for _ in 0..TRIES {
        let start = gauge.now();
        // SAFETY: The calls of `measure` return once, read only its path, and write only its buffer.
        let (_, trace) = unsafe { tracer.syscall(number, [first, second, third, 0, 0, 0]) }?;
        let run = gauge.now() - start;
        match trace.complete() {
            Ok(branches) => return Ok(run.with(Quantity::Branches, branches.len() as f64)),
            Err(gap) => last_gap = gap.to_string(),
        }
    }
    bail!("none of {TRIES} traces was complete: {last_gap}")
}
