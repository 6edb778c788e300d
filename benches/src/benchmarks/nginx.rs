//! The thesis' tables 4.6 and 4.7.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tallyvm_guest_tests::pmu::schedule;

use super::Benchmark;
use super::published::{Published, THESIS, THESIS_MODES};
use crate::child::KillOnDrop;
use crate::figure::{Figure, Quantity, Sample};
use crate::gauge::Gauge;
use crate::recording::{ADDED, Comparison, Recording, WHOLE};
use crate::tools::Program;

const LATENCY: &str = "A request's mean latency";
const PROFILED: &str = "perf record";
/// What the thesis' bytes and requests per second work out to.
const PAGE_SIZE: usize = 80_000;
const NOBODY: u32 = 65534;
const REQUESTS: u64 = 200_000;
const LAB_REQUESTS: u64 = 300;
const CONNECTIONS: u32 = 16;
/// With more, how requests fall into batches changes a short run's cost by more than profiling does.
const LAB_CONNECTIONS: u32 = 1;
/// Has wrk mark the start and the end of its load on standard error.
const SCRIPT: &str = r#"
function init(arguments)
    left, text = tonumber(arguments[1]), wrk.format()
    io.stderr:write("\n")
end
function request()
    left = left - 1
    if left == 0 then
        wrk.thread:stop()
        io.stderr:write("\n")
    end
    return text
end
function done(summary, latency)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    io.stderr:write(string.format("%d %d %d\n", summary.requests, failed, latency.mean * 1000))
end
"#;

pub const BENCHMARK: Benchmark = Benchmark {
    title: "nginx under wrk, for each request",
    method: "wrk keeps 16 connections busy on the loopback interface, fetching 80 kB from one nginx \
        process. Both share the one CPU. perf samples nginx's user-mode cycles at 4 kHz. A run is 200,000 \
        requests. In the lab it is 300, on one connection, and a process that wakes waits for the other to block.",
    programs: &[Program::Perf, Program::Nginx, Program::Wrk],
    published: &[
        Published {
            table: ADDED,
            authors: THESIS,
            source: "worked out from tables 4.6 and 4.7",
            quantity: Quantity::Percent,
            modes: THESIS_MODES,
            rows: &[(PROFILED, &[0.27, 18.0, 1.84])],
        },
        Published {
            table: WHOLE,
            authors: THESIS,
            source: "the inverse of the requests per second in tables 4.6 and 4.7",
            quantity: Quantity::Nanoseconds,
            modes: THESIS_MODES,
            rows: &[
                ("not profiled", &[27_745., 30_736., 31_133.]),
                (PROFILED, &[27_822., 36_267., 31_707.]),
            ],
        },
        Published {
            table: LATENCY,
            authors: THESIS,
            source: "tables 4.6 and 4.7",
            quantity: Quantity::Nanoseconds,
            modes: THESIS_MODES,
            rows: &[
                ("not profiled", &[417_520., 488_860., 494_020.]),
                (PROFILED, &[424_900., 577_320., 505_490.]),
            ],
        },
    ],
    ..Benchmark::new("nginx", measure)
};

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    bring_up_loopback().context("cannot bring up the loopback interface")?;
    if gauge.is_simulated {
        // No waking preempts, so that every request takes the same two context switches.
        schedule(libc::SCHED_BATCH, 0);
    }
    let (nginx, port) = serve()?;
    fs::write("wrk.lua", SCRIPT)?;
    // The first load pays for pages that the later ones find ready.
    load(gauge, port)?;
    let run = |latencies: &mut Vec<_>| {
        let (each, latency) = load(gauge, port)?;
        latencies.push(Sample::default().with(Quantity::Nanoseconds, latency));
        Ok(each)
    };
    let mut plain = Vec::new();
    let mut profiled = Vec::new();
    let mut comparison = Comparison::new(gauge, || run(&mut plain))?;
    let mut recording = Recording::start(&format!("-F 4000 -e cycles:u -p {}", nginx.0.id()))?;
    comparison.add(PROFILED, gauge, &mut recording, || run(&mut profiled))?;
    recording.finish("period")?;

    let mut figures = comparison.figures();
    figures.push(Figure::new(LATENCY, "not profiled", plain));
    figures.push(Figure::new(LATENCY, PROFILED, profiled));
    Ok(figures)
}

/// Guests boot with it down.
fn bring_up_loopback() -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    // SAFETY: All zeroes are a valid request, and the calls touch only that.
    let failed = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
        libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS, &mut request) != 0 || {
            request.ifr_ifru.ifru_flags |= i16::try_from(libc::IFF_UP).expect("it is bit 0");
            libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) != 0
        }
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Starts nginx, and returns when it listens. As root it would look up a user, which guests lack.
fn serve() -> Result<(KillOnDrop, u16)> {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|module| format!("{module}_temp_path .;"));
    let configuration = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; sendfile on; keepalive_requests 1000000000; {}
            server {{ listen {address}; root .; }}
        }}",
        temporary.concat()
    );
    fs::write("nginx.conf", configuration)?;
    fs::write("index.html", [b'x'; PAGE_SIZE])?;
    for file in [".", "nginx.conf", "index.html"] {
        chown(file, Some(NOBODY), None)?;
    }
    // A copy, since that user may not be able to reach the original.
    fs::copy("nginx", "server")?;
    let mut nginx = Command::new("./server");
    nginx.args(["-p", ".", "-c", "nginx.conf", "-e", "stderr"]);
    let nginx = nginx.uid(NOBODY).gid(NOBODY).spawn();
    let mut nginx = KillOnDrop(nginx.context("cannot start nginx")?);
    while TcpStream::connect(address).is_err() {
        ensure!(nginx.0.try_wait()?.is_none(), "nginx did not start");
        thread::sleep(Duration::from_millis(1));
    }
    Ok((nginx, address.port()))
}

/// What one request takes, and its mean latency in nanoseconds.
fn load(gauge: &Gauge, port: u16) -> Result<(Sample, f64)> {
    let wrk = Command::new("wrk")
        .args("-t 1 -d 1h -s wrk.lua -c".split(' '))
        .arg(gauge.scaled(CONNECTIONS, LAB_CONNECTIONS).to_string())
        .arg(format!("http://127.0.0.1:{port}/index.html"))
        .args(["--", &gauge.scaled(REQUESTS, LAB_REQUESTS).to_string()])
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn();
    let mut wrk = KillOnDrop(wrk.context("cannot start wrk")?);
    let mut marks = BufReader::new(wrk.0.stderr.take().expect("it is piped"));
    let mut said = String::new();
    marks.read_line(&mut said)?;
    let start = gauge.now();
    marks.read_line(&mut said)?;
    let whole = gauge.now() - start;
    kill_process(Pid::from_child(&wrk.0), Signal::INT)?;
    marks.read_to_string(&mut said)?;

    let numbers: Result<Vec<u64>, _> = said.split_whitespace().map(str::parse).collect();
    match numbers.as_deref() {
        Ok(&[requests, 0, latency]) if requests > 0 => Ok((whole / requests, latency as f64)),
        _ => bail!("wrk's requests failed: {}", said.trim()),
    }
}
