//! Tells the user what takes so long.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const MOMENT: Duration = Duration::from_secs(3);
const HEARTBEAT: Duration = Duration::from_secs(30);

/// Writes to the real standard error, which unlike `eprintln!` the test runner does not capture.
pub fn progress(message: impl Display) {
    let _ = io::stderr().write_all(format!("lab: {message}\n").as_bytes());
}

/// Does `work`, and unless it is over in a moment, says so at its start, now and then, and at its end.
pub fn step<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let elapsed =
        move || humantime::format_duration(Duration::from_secs(start.elapsed().as_secs()));
    let (working, done) = mpsc::channel::<()>();
    let result = thread::scope(|scope| {
        scope.spawn(move || {
            let goes_on_for = |time| done.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if goes_on_for(MOMENT) {
                progress(what);
                while goes_on_for(HEARTBEAT) {
                    progress(format_args!("  still {what} ({})", elapsed()));
                }
                progress(format_args!("  {what} took {}", elapsed()));
            }
        });
        let _working = working;
        work()
    });
    result.with_context(|| format!("failed {what}"))
}
