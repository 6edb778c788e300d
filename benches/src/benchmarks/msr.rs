//! The thesis' table 4.1.

use anyhow::{Context, Result};
use tallyvm_guest_tests::pmu::event::Event;
use tallyvm_guest_tests::pmu::msr::{self, Device};

use super::Benchmark;
use super::published::{Published, THESIS};
use crate::figure::{Figure, Quantity};
use crate::gauge::Gauge;
use crate::mode::Mode;

const TABLE: &str = "One access";
const ACCESSES: usize = 200;
const REGISTERS: [(&str, u32); 4] = [
    ("EVTSEL", msr::EVTSEL0),
    ("PMC", msr::A_PMC0),
    ("GLOBAL_CTRL", msr::GLOBAL_CTRL),
    ("GLOBAL_STATUS", msr::GLOBAL_STATUS),
];

pub const BENCHMARK: Benchmark = Benchmark {
    title: "Reading and writing the PMU's MSRs",
    method: "200 accesses in one call of Linux's msr driver, while a counter runs. A write puts back \
        the value read. Every figure includes the driver's loop, which is nearly all of bare metal's; \
        the thesis timed the bare instruction. It also passed EVTSEL through, which tallyvm does only \
        with --pmu-msrs.",
    published: &[Published {
        table: TABLE,
        authors: THESIS,
        source: "table 4.1",
        quantity: Quantity::Cycles,
        modes: &[Mode::BareMetal, Mode::Emulated, Mode::PmuPassthrough],
        rows: &[
            ("read EVTSEL", &[107., 3134., 143.]),
            ("write EVTSEL", &[186., 3200., 219.]),
            ("read PMC", &[90., 3128., 127.]),
            ("write PMC", &[175., 3202., 208.]),
            ("read GLOBAL_CTRL", &[87., 3076., 123.]),
            ("write GLOBAL_CTRL", &[134., 3134., 168.]),
            ("read GLOBAL_STATUS", &[87., 3120., 122.]),
        ],
    }],
    ..Benchmark::new("msr", measure)
};

pub const WITH_SELECTORS: Benchmark = Benchmark {
    name: "msr-selectors",
    title: "Reading and writing the PMU's MSRs, with selectors passed through",
    method: "As msr, with --pmu-msrs counters,globals,selectors, as in the thesis.",
    modes: &[Mode::BareMetal, Mode::PmuPassthrough, Mode::NmiPassthrough],
    flags: super::benchmark::WITH_SELECTORS,
    ..BENCHMARK
};

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let cpu = rustix::thread::sched_getcpu();
    let device = Device::open(cpu).context("cannot open the MSRs; run `modprobe msr`")?;
    Event::user_branches(0).during(|| {
        let mut figures = Vec::new();
        for (name, msr) in REGISTERS {
            let mut values = [[0; 8]; ACCESSES];
            let reads = gauge.each(ACCESSES as u64, || Ok(device.read_each(msr, &mut values)?))?;
            figures.push(Figure::new(TABLE, &format!("read {name}"), reads));
            if msr != msr::GLOBAL_STATUS {
                let writes = gauge.each(ACCESSES as u64, || {
                    device.write_each(msr, &values).context(
                        "cannot write an MSR; lockdown and msr.allow_writes must permit it",
                    )
                })?;
                figures.push(Figure::new(TABLE, &format!("write {name}"), writes));
            }
        }
        Ok(figures)
    })
}
