//! A script's `#!` line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub struct Shebang<'a> {
    pub interpreter: &'a Path,
    /// What the interpreter will look for on `PATH`, if it is `env`.
    pub through_env: Option<&'a OsStr>,
    /// Linux would take the carriage return for a part of the last word.
    pub ends_as_on_windows: bool,
}

impl<'a> Shebang<'a> {
    /// `start` is the start of a file. Gives `None` unless that is a script.
    pub fn parse(start: &'a [u8]) -> Option<Self> {
        let line = start.strip_prefix(b"#!")?.split(|&b| b == b'\n').next()?;
        let mut words = (line.split(u8::is_ascii_whitespace)).filter(|word| !word.is_empty());
        let interpreter = Path::new(OsStr::from_bytes(words.next().unwrap_or_default()));
        let name = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='));
        Some(Self {
            interpreter,
            through_env: (name.filter(|_| interpreter.ends_with("env"))).map(OsStr::from_bytes),
            ends_as_on_windows: line.ends_with(b"\r"),
        })
    }
}
