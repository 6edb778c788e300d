//! The log, in Firecracker's format.

use std::fmt::{Display, Write};
use std::io;
use std::panic::Location;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::SystemTime;

pub use crate::level::Level;
use crate::model::Logger;
use crate::sink::{Sink, open_output};
use crate::{At, Fault};

/// The module of messages about requests. These names are Firecracker's, for its `module` filter.
pub const API: &str = "firecracker::api_server";
/// The module of messages about the process.
pub const PROCESS: &str = "firecracker";
/// The module of messages about the machine.
pub const MACHINE: &str = "vmm";
/// The module of `--boot-timer`'s message.
pub const BOOT_TIMER: &str = "vmm::devices::pseudo::boot_timer";

/// A message, which may quote a client, is cut off after about so many bytes.
const MAX_LINE: usize = 2048;

/// A log that any thread can write to.
pub struct Log {
    instance_id: String,
    state: Mutex<State>,
}

struct State {
    sink: Sink,
    level: Level,
    module: String,
    shows_level: bool,
    shows_origin: bool,
    missed: u64,
}

impl Log {
    /// A log that goes to `output` until it is given a path.
    pub fn new(instance_id: &str, output: impl io::Write + Send + 'static) -> Self {
        Self {
            instance_id: instance_id.into(),
            state: Mutex::new(State {
                sink: Sink::new(output),
                level: Level::default(),
                module: String::new(),
                shows_level: false,
                shows_origin: false,
                missed: 0,
            }),
        }
    }

    /// Applies the settings in `logger`. Omitted settings keep their values, except for the level,
    /// which returns to its default as in Firecracker.
    pub fn configure(&self, logger: &Logger) -> Result<(), Fault> {
        let mut state = self.state();
        if let Some(path) = &logger.log_path {
            state.sink = Sink::new(open_output(path).at("log_path")?);
        }
        if let Some(module) = &logger.module {
            state.module.clone_from(module);
        }
        state.level = logger.level.unwrap_or_default();
        state.shows_level = logger.show_level.unwrap_or(state.shows_level);
        state.shows_origin = logger.show_log_origin.unwrap_or(state.shows_origin);
        Ok(())
    }

    /// Writes `message` as one line, whatever characters it has.
    #[track_caller]
    pub fn write(&self, level: Level, module: &str, message: impl Display) {
        let mut state = self.state();
        if level > state.level || !module.starts_with(&state.module) {
            return;
        }
        let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let mut line = format!(
            "{} [{}:{}",
            time.trim_end_matches('Z'),
            self.instance_id,
            thread::current().name().unwrap_or("-")
        );
        if state.shows_level {
            line += &format!(":{level:?}").to_ascii_uppercase();
        }
        if state.shows_origin {
            let origin = Location::caller();
            _ = write!(line, ":{}:{}", origin.file(), origin.line());
        }
        let line = one_line(format_args!("{line}] {message}"));
        state.missed += u64::from(!state.sink.write_line(line));
    }

    /// Returns how many lines were dropped because the output was full.
    pub fn missed(&self) -> u64 {
        self.state().missed
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Escapes the control characters in `message`, and cuts it off if it is long.
pub fn one_line(message: impl Display) -> String {
    let mut line = String::new();
    for character in message.to_string().chars() {
        match character {
            _ if line.len() >= MAX_LINE => break,
            _ if character.is_control() => line.extend(character.escape_default()),
            _ => line.push(character),
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_filtered_and_stay_on_one_short_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = Log::new("vm-1", file.reopen().unwrap());
        let logger = r#"{"level": "warning", "show_level": true, "module": "firecracker"}"#;
        log.configure(&crate::json::parse(logger).unwrap()).unwrap();
        log.write(Level::Info, API, "too detailed");
        log.write(Level::Error, MACHINE, "of another module");
        log.write(Level::Warn, API, "one\nline\x1b[2J");
        log.write(Level::Error, PROCESS, "é".repeat(MAX_LINE));

        let text = std::fs::read_to_string(file.path()).unwrap();
        let [first, second] = Vec::from_iter(text.lines())[..] else {
            panic!("{text}");
        };
        let (time, rest) = first.split_once(" [vm-1:").unwrap();
        humantime::parse_rfc3339_weak(time).unwrap();
        assert!(rest.ends_with(r":WARN] one\nline\u{1b}[2J"), "{rest}");
        assert!(second.contains(":ERROR] éé") && second.len() <= MAX_LINE + 1);
    }
}
