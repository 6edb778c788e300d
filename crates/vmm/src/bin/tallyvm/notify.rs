//! The command's own messages.

use std::fmt::Display;
use std::io::{self, Write};

use crate::streams::Blocking;

/// Unlike `eprintln!`, this does not panic when nobody is listening.
pub fn notify(message: impl Display) {
    _ = Blocking::new(io::stderr()).write_all(format!("tallyvm: {message}\n").as_bytes());
}
