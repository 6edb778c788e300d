//! Files and FIFOs for output that must never hold up the process.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use rustix::fs::OFlags;

use crate::Fault;

/// Opens or creates `path` for appending. If it is a FIFO, neither opening it nor writing to it
/// blocks.
pub fn open_output(path: &Path) -> Result<File, Fault> {
    // With a reader of our own, a FIFO opens at once and outlives its other readers.
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed())
        .open(path)
        .map_err(|cause| Fault::new(format_args!("cannot open {}: {cause}", path.display())))
}

/// Writes whole lines, and drops whole lines when there is no room.
pub struct Sink {
    /// It is never locked. The mutex keeps the types that hold a sink `Sync`.
    file: Mutex<Box<dyn Write + Send>>,
    /// The end of a line of which only the start fitted.
    unfinished: Vec<u8>,
}

impl Sink {
    pub fn new(file: impl Write + Send + 'static) -> Self {
        Self {
            file: Mutex::new(Box::new(file)),
            unfinished: Vec::new(),
        }
    }

    /// Returns false if the line is dropped.
    pub fn write_line(&mut self, line: String) -> bool {
        self.write_some();
        if !self.unfinished.is_empty() {
            return false;
        }
        self.unfinished = (line + "\n").into();
        let has_begun = self.write_some();
        if !has_begun {
            self.unfinished.clear();
        }
        has_begun
    }

    fn write_some(&mut self) -> bool {
        !self.unfinished.is_empty() && {
            let file = self.file.get_mut().unwrap_or_else(PoisonError::into_inner);
            let written = file.write(&self.unfinished).unwrap_or(0);
            self.unfinished.drain(..written);
            written > 0
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use rustix::fs::{CWD, Mode};

    use super::*;

    #[test]
    fn a_fifo_that_nobody_reads_costs_whole_lines_and_no_wait() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("fifo");
        rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        let mut sink = Sink::new(open_output(&path).unwrap());
        let line = "x".repeat(10_000);
        let taken = (0..1000).filter(|_| sink.write_line(line.clone())).count();
        assert!((1..1000).contains(&taken));

        let mut reader = open_output(&path).unwrap();
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap_err();
        assert!(sink.write_line("last".into()));
        reader.read_to_string(&mut text).unwrap_err();
        assert_eq!(text, (line + "\n").repeat(taken) + "last\n");
    }
}
