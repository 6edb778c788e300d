//! `tallyvm top`.

mod client;
mod screen;
mod usage;

use std::io::{self, IsTerminal, Write};
use std::mem;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use tallyvm::observe::Report;
use tallyvm::{Error, Result};

use crate::args::Top;
use crate::destination::Destination;
use crate::outside_profile;
use crate::signals::HeldSignals;
use crate::terminal::{self, RawMode};
use client::Client;
use usage::Interval;

const CONTROL_C: u8 = 3;
const HOME: &str = "\x1b[H";
const CLEAR_REST_OF_LINE: &str = "\x1b[K";
const CLEAR_REST_OF_SCREEN: &str = "\x1b[J";

/// Returns the exit code. A guest that somebody else was observing stays so.
pub fn run(arguments: &Top) -> Result<u8> {
    // Held until the end, so that no signal leaves the guest traced.
    let mut signals = HeldSignals::new(false)
        .map_err(|cause| Error::Config(format!("cannot watch for signals: {cause}")))?;
    let flame_graph = arguments
        .flamegraph
        .as_deref()
        .map(Destination::new)
        .transpose()?;
    let client = Client(&arguments.api_sock);
    let earlier = client.read()?;
    let is_ours = earlier.is_none();
    if is_ours {
        client.attach(!arguments.no_syscalls)?;
    }
    let mut report = earlier.unwrap_or_default();
    let mut watched = watch(arguments, &client, &mut report, &mut signals);
    if flame_graph.is_some() && watched.is_ok() {
        // It has the time since the last update too.
        watched = client
            .read()
            .map(|last| report = last.unwrap_or(mem::take(&mut report)));
    }
    if is_ours {
        watched = watched.and(client.detach());
    }
    // What was seen of a VM that has since ended is still worth having.
    let written = flame_graph.map_or(Ok(()), |it| outside_profile::write(&report, it));
    watched.and(written).map(|()| 0)
}

fn watch(
    arguments: &Top,
    client: &Client<'_>,
    last: &mut Report,
    signals: &mut HeldSignals,
) -> Result<()> {
    let is_terminal = io::stdout().is_terminal();
    let is_live = is_terminal && !arguments.json;
    let keyboard = io::stdin().as_fd().try_clone_to_owned().ok();
    let raw_mode = keyboard.filter(|_| is_live).and_then(RawMode::for_console);
    let endless = if is_terminal { u64::MAX } else { 1 };

    for _ in 0..arguments.iterations.unwrap_or(endless) {
        if !wait(arguments.delay, signals, raw_mode.is_some()) {
            break;
        }
        let report = client.read()?.ok_or_else(|| {
            Error::Config("another client has stopped observing the guest; start again".into())
        })?;
        let text = if arguments.json {
            serde_json::json!(report).to_string() + "\n"
        } else {
            draw(&Interval::between(last, &report), is_live)
        };
        let mut stdout = io::stdout();
        match stdout
            .write_all(text.as_bytes())
            .and_then(|()| stdout.flush())
        {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => break,
            result => result.map_err(|cause| Error::Config(format!("cannot print: {cause}")))?,
        }
        *last = report;
    }
    Ok(())
}

fn draw(interval: &Interval<'_>, is_live: bool) -> String {
    if !is_live {
        return screen::lines(interval, usize::MAX, usize::MAX).join("\n") + "\n\n";
    }
    let size = terminal::size().unwrap_or_default();
    // A character in the last column, or a line in the last row, would move the others.
    let [columns, rows] = [size.columns, size.rows].map(|it| usize::from(it).saturating_sub(1));
    let lines = screen::lines(interval, columns, rows);
    let lines = lines
        .iter()
        .map(|line| format!("{line}{CLEAR_REST_OF_LINE}\n"));
    format!("{HOME}{}{CLEAR_REST_OF_SCREEN}", String::from_iter(lines))
}

/// Returns false if the user has asked for an end.
fn wait(delay: Duration, signals: &mut HeldSignals, has_keyboard: bool) -> bool {
    let start = Instant::now();
    let stdin = io::stdin();
    while let Some(left) = delay.checked_sub(start.elapsed()) {
        let mut fds = vec![PollFd::new(signals, PollFlags::IN)];
        fds.extend(has_keyboard.then(|| PollFd::new(&stdin, PollFlags::IN)));
        _ = rustix::event::poll(&mut fds, Timespec::try_from(left).ok().as_ref());
        let has_key = fds.get(1).is_some_and(|fd| !fd.revents().is_empty());
        if signals.take().is_some() || (has_key && is_key_for_quitting()) {
            return false;
        }
    }
    signals.take().is_none()
}

fn is_key_for_quitting() -> bool {
    let mut key = [0];
    let has_hung_up = rustix::io::read(io::stdin(), &mut key) != Ok(1);
    has_hung_up || matches!(key, [b'q' | CONTROL_C])
}
