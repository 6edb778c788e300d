//! The experiment of Ishiguro's thesis, in small: vCPUs that wait for one another on too few CPUs.

use std::thread;

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_setaffinity};
use tallyvm_guest_tests::pmu::allowed_cpus;
use tallyvm_guest_tests::spin::{Cost, Crowd, Job};

use super::{Benchmark, Published};
use crate::figure::{Figure, Quantity, Sample};
use crate::gauge::Gauge;
use crate::mode::Mode;
use crate::site::{self, Site};

const RUNS: usize = 7;
/// The values of `--spin-boost`, of which the first is the baseline.
const BOOSTS: [Option<&str>; 6] = [
    None,
    Some("ipi"),
    Some("relaxed"),
    Some("deboost"),
    Some("ipi,relaxed"),
    Some("ipi,relaxed,deboost"),
];
const METHOD: &str = "Four vCPUs share two CPUs with the two of a neighbour that computes. Each \
    does a fixed job: arithmetic between TLB shootdowns, or system calls that take one spinlock. \
    The exits are pause-loop exits, the instructions are the vCPUs' in guest and host, the cycles \
    run from the job's start to its end, and the percentage is the neighbour's share of the two \
    VMs' CPU time, of which a third is its due. Spinning comes in rare bursts, which a median \
    hides, so the last table adds up all runs of both jobs.";
const SAVED: &str = "All runs: the pause-loop exits, and the percentage saved";

pub const BENCHMARK: Benchmark = Benchmark {
    title: "Overcommitted vCPUs",
    method: METHOD,
    modes: &[Mode::NoPmu],
    run_on_host: |site| on_two_cpus(site, ""),
    feature: Some("spin-boost"),
    is_erratic: true,
    ..Benchmark::new("spin-pv", |_| bail!("this benchmark runs on the host"))
};

pub const WITHOUT_PV: Benchmark = Benchmark {
    name: "spin-nopv",
    title: "Overcommitted vCPUs without paravirtual help",
    run_on_host: |site| on_two_cpus(site, "nopv"),
    published: &[Published {
        table: SAVED,
        authors: "Ishiguro",
        source: "section 2.5 of his thesis, averages over 15 benchmarks on Linux 5.6",
        quantity: Quantity::Percent,
        modes: &[Mode::NoPmu],
        rows: &[
            ("deboost", &[38.]),
            ("all three, at least", &[72.]),
            ("all three, at most", &[80.]),
        ],
    }],
    ..BENCHMARK
};

fn on_two_cpus(site: &Site, cmdline: &str) -> Result<Vec<Figure>> {
    let allowed = allowed_cpus();
    let other = allowed.iter().filter(|&cpu| cpu != site.cpu).last();
    let mut cpus = CpuSet::new();
    cpus.set(site.cpu);
    cpus.set(other.context("this benchmark needs two CPUs")?);
    // The vCPUs' threads inherit the choice.
    let confined = || {
        sched_setaffinity(None, &cpus)?;
        measure(site, cmdline)
    };
    thread::scope(|scope| scope.spawn(confined).join().expect("it does not panic"))
}

fn measure(site: &Site, cmdline: &str) -> Result<Vec<Figure>> {
    let rounds = Gauge::new(site.mode)?.scaled(2000, 20);
    let (kernel, probe) = (site.kernel()?, site::probe()?);
    let crowd = Crowd::new(&kernel, &probe)?;
    let mut figures = Vec::new();
    let mut totals = Vec::new();
    for boost in BOOSTS {
        let row = boost.unwrap_or("none");
        let boost = boost.map(str::parse).transpose()?;
        let vm = crowd.boot(cmdline, boost.unwrap_or_default())?;
        let mut exits = 0;
        for job in [Job::Shootdowns, Job::Locks] {
            let runs = (0..RUNS).map(|_| crowd.measure(&vm, job, rounds));
            let runs = runs.collect::<Result<Vec<_>>>()?;
            exits += runs.iter().map(|it| it.ple_exits).sum::<u64>();
            let table = |subject| format!("One job of {}: {subject}", job.name());
            figures.push(Figure::new(&table("its work"), row, runs.iter().map(work)));
            figures.push(Figure::new(&table("its time"), row, runs.iter().map(time)));
        }
        totals.push((row, exits as f64));
    }

    let baseline = totals[0].1;
    for (row, exits) in totals {
        let mut total = Sample::default().with(Quantity::Exits, exits);
        if baseline > 0. {
            total = total.with(Quantity::Percent, 100. * (1. - exits / baseline));
        }
        figures.push(Figure::new(SAVED, row, [total]));
    }
    Ok(figures)
}

fn work(cost: &Cost) -> Sample {
    Sample::default()
        .with(Quantity::Exits, cost.ple_exits as f64)
        .with(Quantity::Instructions, cost.instructions as f64)
}

fn time(cost: &Cost) -> Sample {
    Sample::default()
        .with(Quantity::Cycles, cost.cycles as f64)
        .with(Quantity::Percent, cost.neighbours_share)
}
