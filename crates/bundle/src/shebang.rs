//! Parses a script's `#!` line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub struct Shebang<'a> {
    pub interpreter: &'a Path,
    /// If the interpreter is `env`, this is the program that it will look for on `PATH`.
    pub env_program: Option<&'a OsStr>,
    /// Whether the line ends in a carriage return, which Linux takes as a part of the last word.
    pub has_windows_line_end: bool,
}

impl<'a> Shebang<'a> {
    /// The number of bytes that Linux reads of a script to find its `#!` line.
    pub const MAX_SIZE: usize = 256;

    /// Parses the first bytes of a file. Returns `None` if the file is not a script.
    pub fn parse(start: &'a [u8]) -> Option<Self> {
        let line = start.strip_prefix(b"#!")?.split(|&b| b == b'\n').next()?;
        let mut words = line
            .split(u8::is_ascii_whitespace)
            .filter(|word| !word.is_empty());
        let interpreter = Path::new(OsStr::from_bytes(words.next().unwrap_or_default()));
        let env_program = if interpreter.ends_with("env") {
            // Options and assignments come before the program.
            words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))
        } else {
            None
        };
        Some(Self {
            interpreter,
            env_program: env_program.map(OsStr::from_bytes),
            has_windows_line_end: line.ends_with(b"\r"),
        })
    }
}
