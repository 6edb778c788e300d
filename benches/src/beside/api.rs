//! From a monitor's start to its API socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::pmu::schedule;

use super::table::{Figure, Unit};
use super::vmm::{SOCKET, Vmm};

const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_micros(20);
const ATTEMPTS: usize = 10_000;

pub fn measure(vmm: &Vmm) -> Result<Vec<Figure>> {
    // This thread must run the moment that it is woken.
    schedule(libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, 1);
    let figures = vmm.explain(start(vmm));
    schedule(libc::SCHED_OTHER, 0);
    figures
}

fn start(vmm: &Vmm) -> Result<Vec<Figure>> {
    let (_running, start) = vmm.start(&[])?;
    let attempt = |_| {
        UnixStream::connect(SOCKET)
            .inspect_err(|_| thread::sleep(RETRY))
            .ok()
    };
    let mut socket = (0..ATTEMPTS)
        .find_map(attempt)
        .context("it does not listen")?;
    let connected = Reading::now();
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.write_all(b"GET /machine-config HTTP/1.1\r\n\r\n")?;
    let mut status = String::new();
    BufReader::new(socket).read_line(&mut status)?;
    let answered = Reading::now();
    ensure!(status.starts_with("HTTP/1.1 200"), "it answered {status:?}");

    let rows = [
        ("start to API socket", connected),
        ("start to the API's first answer", answered),
    ];
    let figure = |(row, end): (&str, Reading)| {
        Figure::new(Unit::Instructions, row, (end - start).instructions as f64)
    };
    Ok(rows.map(figure).into())
}
