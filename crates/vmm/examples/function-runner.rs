//! Serves one of the host's programs as a function, over HTTP on loopback.
//!
//! `function-runner KERNEL PORT PROGRAM [ARGS...]`
//!
//! Each request gets its own clone of a warm snapshot. Its body is the program's input, and the
//! reply has the program's output, with the user-mode instructions in `X-Instructions`. The guest
//! reports those itself. Where the host can meter it, `X-Metered-Instructions` and `X-Metered-Cycles`
//! have all that the clone ran, which it cannot forge.

use std::error::Error;
use std::io::Read;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use tallyvm::{Command, Config, Snapshot, Vm, pmu};
use tiny_http::{Header, Request, Response, ResponseBox, Server};

const EVENT: &str = "instructions:u";
const WORKERS: usize = 4;
const MAX_BODY: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> ExitCode {
    if let Err(error) = serve(&Vec::from_iter(env::args().skip(1))) {
        eprintln!("function-runner: {error}");
    }
    ExitCode::FAILURE
}

fn serve(arguments: &[String]) -> Result<()> {
    let [kernel, port, program, rest @ ..] = arguments else {
        return Err("usage: function-runner KERNEL PORT PROGRAM [ARGS...]".into());
    };
    let server = Server::http((Ipv4Addr::LOCALHOST, port.parse()?))?;
    let command = Command::new(program).args(rest).events([EVENT]);
    let snapshot = warm_up(kernel, program, &command)?;
    let command = command.timeout(TIMEOUT).max_output(MAX_BODY);
    println!("listening on http://{}", server.server_addr());

    let work = || {
        for mut request in server.incoming_requests() {
            let reply = invoke(&snapshot, &command, &mut request);
            _ = request.respond(reply.unwrap_or_else(|error| failure(500, &error.to_string())));
        }
    };
    thread::scope(|scope| (0..WORKERS).for_each(|_| _ = scope.spawn(work)));
    Ok(())
}

/// Boots a guest, and runs the program once so that the snapshot has its pages and its counter set up.
fn warm_up(kernel: &str, program: &str, command: &Command) -> Result<Snapshot> {
    let mut pmu = pmu::Request::new(pmu::Mode::Passthrough);
    pmu.meter = true;
    if let Err(refusal) = tallyvm::probe(&pmu) {
        eprintln!("function-runner: going without the meter: {refusal}");
        pmu.meter = false;
    }
    let config = Config::builder(kernel).pmu(pmu).program(program).build()?;
    let vm = Vm::builder(&config).start()?;
    vm.wait_ready()?;
    vm.run(&command.clone().timeout(TIMEOUT))?;

    // The snapshot keeps its memory file open, so the directory can go.
    let directory = tempfile::tempdir()?;
    let [state, memory] = ["state", "memory"].map(|name| directory.path().join(name));
    vm.snapshot(&state, &memory)?;
    Ok(Snapshot::open(state, memory)?)
}

fn invoke(snapshot: &Snapshot, command: &Command, request: &mut Request) -> Result<ResponseBox> {
    let mut body = Vec::new();
    request
        .as_reader()
        .take(MAX_BODY as u64 + 1)
        .read_to_end(&mut body)?;
    if body.len() > MAX_BODY {
        return Ok(failure(413, "the body is larger than 1 MiB"));
    }
    let vm = Vm::restore(snapshot).sandbox(true).start()?;
    let output = match vm.run(&command.clone().input(body)) {
        Err(error @ tallyvm::Error::TimedOut(_)) => return Ok(failure(504, &error.to_string())),
        result => result?,
    };
    let count = output.count(EVENT).ok_or("the guest had no counter free")?;
    let mut counts = vec![("X-Instructions", count)];
    vm.pause()?;
    if let Some(own) = vm.metered_since_start()? {
        counts.push(("X-Metered-Instructions", own.instructions));
        counts.push(("X-Metered-Cycles", own.cycles));
    }
    let mut reply = if output.status.success() {
        Response::from_data(output.stdout)
    } else {
        Response::from_data(output.stderr).with_status_code(500)
    };
    for (name, count) in counts {
        reply.add_header(Header::from_bytes(name, count.to_string()).or(Err("bad header"))?);
    }
    Ok(reply.boxed())
}

fn failure(status: u16, message: &str) -> ResponseBox {
    let reply = Response::from_string(format!("{message}\n"));
    reply.with_status_code(status).boxed()
}
