//! A monitor's API, and the way from its start to there.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::pmu::schedule;

use super::table::Figure;
use super::vmm::{SOCKET, Vmm};

const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_micros(20);
const ATTEMPTS: usize = 10_000;
const LONGEST_START_US: u64 = 4096;

/// Has this thread run the moment that it is woken.
pub fn urgently<T>(work: impl FnOnce() -> T) -> T {
    schedule(libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, 1);
    let result = work();
    schedule(libc::SCHED_OTHER, 0);
    result
}

pub fn connect() -> Result<UnixStream> {
    let attempt = |_| {
        UnixStream::connect(SOCKET)
            .inspect_err(|_| thread::sleep(RETRY))
            .ok()
    };
    (0..ATTEMPTS)
        .find_map(attempt)
        .context("it does not listen")
}

/// Returns the meter as of the answer, which must be a success.
pub fn request(mut socket: UnixStream, line: &str, body: &str) -> Result<Reading> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let request = format!(
        "{line} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    socket.write_all(request.as_bytes())?;
    let mut status = String::new();
    BufReader::new(socket).read_line(&mut status)?;
    let answered = Reading::now();
    ensure!(status.starts_with("HTTP/1.1 20"), "{line} got {status:?}");
    Ok(answered)
}

/// Finds the shortest wait after which one try succeeds. Retries would cost a quarter as much as the
/// start, and round it up by as much as a tenth.
fn start_to_socket(vmm: &Vmm) -> Result<Reading> {
    let mut too_short = 0_u64;
    let mut enough = LONGEST_START_US;
    let mut spent = None;
    while enough - too_short > 1 {
        let wait = too_short.midpoint(enough);
        let (_running, start) = vmm.start(&[])?;
        thread::sleep(Duration::from_micros(wait));
        match UnixStream::connect(SOCKET) {
            Ok(_) => (enough, spent) = (wait, Some(Reading::now() - start)),
            Err(_) => too_short = wait,
        }
    }
    spent.context("it does not listen")
}

pub fn measure(vmm: &Vmm) -> Result<Vec<Figure>> {
    let to_socket = start_to_socket(vmm)?;
    let (_running, start) = vmm.start(&[])?;
    let answered = request(connect()?, "GET /machine-config", "")?;
    Ok(vec![
        Figure::instructions("start to API socket", to_socket),
        Figure::instructions("start to the API's first answer", answered - start),
    ])
}
