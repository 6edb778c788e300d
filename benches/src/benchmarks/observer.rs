//! The experiments of Prosnitz's thesis: UnixBench's kinds of work, in a guest that is being watched.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, Read, Seek, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tallyvm_guest_tests::pmu::workload::known_loop;

use super::Benchmark;
use crate::figure::{Figure, Sample};
use crate::gauge::Gauge;
use crate::mode::Mode;
use crate::site::{Site, figures_of};

const PLAIN: &str = "One operation, unwatched";
const SAMPLED: &str = "What sampling adds to it";
const TRACED: &str = "What tracing system calls adds to it";
const COPIED_BYTES: usize = 256 << 10;
const SCRIPT: &str = "echo b a c | sort | od | sort -n | wc > /dev/null";

pub const BENCHMARK: Benchmark = Benchmark {
    title: "Watching a guest from outside",
    method: "These are the kinds of work in UnixBench, with which Prosnitz measured his tracer. The \
        emulated and the mediated host have a stock kernel, and the other has the series `watch`. \
        Arithmetic runs long enough for many samples, and so shows what they cost. The other rows \
        are medians of short runs, which a sample seldom meets. In the thesis, tracing left a fifth \
        of the rate of system calls.",
    modes: &[Mode::Emulated, Mode::PmuPassthrough],
    run_on_host,
    ..Benchmark::new("observer", measure)
};

fn run_on_host(site: &Site) -> Result<Vec<Figure>> {
    // The shell is there for the row that runs a script.
    let shell = ["/bin/sh", "-c", "exec \"$@\"", "sh"];
    let run = |action: &[&str]| {
        figures_of(
            &site
                .command_with(action, &shell)?
                .stdin(Stdio::null())
                .output()?,
        )
    };
    let plain = run(&["run"])?;
    let sampled = run(&["run", "--observe-flamegraph", "seen.svg"])?;
    let traced = run(&["run", "--observe", "seen.json"])?;
    let report = fs::read_to_string(site.directory().join("seen.json"))?;
    ensure!(report.contains("getppid"), "no system call was traced");

    let added = |table, watched: &Figure, plain: &Figure| {
        Figure::new(table, &plain.row, [watched.median().over(&plain.median())])
    };
    let mut figures = plain.clone();
    figures.push(added(SAMPLED, &sampled[0], &plain[0]));
    figures.extend(
        traced
            .iter()
            .zip(&plain)
            .map(|(it, plain)| added(TRACED, it, plain)),
    );
    Ok(figures)
}

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let figure = |row: &str, runs: Vec<Sample>| Figure::new(PLAIN, row, runs);
    let branches = gauge.scaled(1_000_000_000, 100_000_000);
    let arithmetic = gauge.collect_long(|| Ok(gauge.once(|| known_loop(branches))))?;
    let mut figures = vec![
        figure("arithmetic", arithmetic),
        // Enough of them that a ring is emptied many times.
        figure("system call", repeat(gauge, 5000, system_call)?),
        figure("pipe, 512 bytes", pipe(gauge)?),
    ];
    for size in [256, 1024, 4096] {
        figures.push(figure(
            &format!("file copy, {size} bytes"),
            copy(gauge, size)?,
        ));
    }
    figures.push(figure("process creation", repeat(gauge, 20, fork)?));
    figures.push(figure("exec", repeat(gauge, 2, || shell(":"))?));
    figures.push(figure("shell script", repeat(gauge, 1, || shell(SCRIPT))?));
    Ok(figures)
}

fn repeat(gauge: &Gauge, times: u64, mut work: impl FnMut() -> Result<()>) -> Result<Vec<Sample>> {
    gauge.each(times, || (0..times).try_for_each(|_| work()))
}

#[expect(
    clippy::unnecessary_wraps,
    reason = "it stands beside work that can fail"
)]
fn system_call() -> Result<()> {
    black_box(std::os::unix::process::parent_id());
    Ok(())
}

fn pipe(gauge: &Gauge) -> Result<Vec<Sample>> {
    let (mut reader, mut writer) = io::pipe()?;
    let mut block = [0; 512];
    repeat(gauge, 1000, || {
        writer.write_all(&block)?;
        Ok(reader.read_exact(&mut block)?)
    })
}

/// Its operation is one block's read and write.
fn copy(gauge: &Gauge, size: usize) -> Result<Vec<Sample>> {
    fs::write("source", vec![1; COPIED_BYTES])?;
    let mut source = File::open("source")?;
    let mut target = File::create("target")?;
    let mut block = vec![0; size];
    repeat(gauge, 1024, || {
        if source.read(&mut block)? == 0 {
            source.rewind()?;
            return Ok(target.rewind()?);
        }
        Ok(target.write_all(&block)?)
    })
}

fn fork() -> Result<()> {
    // SAFETY: The child does nothing but exit, and the parent passes no pointer but null.
    let has_ended = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(0);
        }
        child > 0 && libc::waitpid(child, std::ptr::null_mut(), 0) == child
    };
    ensure!(has_ended, "cannot make a process");
    Ok(())
}

fn shell(script: &str) -> Result<()> {
    let status = Command::new("/bin/sh").args(["-c", script]).status();
    ensure!(
        status.context("cannot run /bin/sh")?.success(),
        "`{script}` failed"
    );
    Ok(())
}
