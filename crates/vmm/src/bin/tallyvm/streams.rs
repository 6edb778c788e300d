//! The standard streams, whatever kind of file they are and in whatever mode they came.

use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use tallyvm::{Error, Result};

use crate::terminal;

/// The most input to keep for further runs.
const MAX_REPLAY: usize = 256 << 20;

/// Waits for room even if the descriptor is non-blocking. That mode is shared with other
/// processes, so it is not ours to change.
pub struct Blocking<'a, F> {
    file: F,
    is_abandoned: Option<&'a AtomicBool>,
}

impl<'a, F: AsFd> Blocking<'a, F> {
    pub fn new(file: F) -> Self {
        Self {
            file,
            is_abandoned: None,
        }
    }

    /// Once `flag` is set, and a signal has ended any wait, the reader counts as gone.
    pub fn unless(mut self, flag: &'a AtomicBool) -> Self {
        self.is_abandoned = Some(flag);
        self
    }
}

impl<F: AsFd> Write for Blocking<'_, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self
            .is_abandoned
            .is_some_and(|it| it.load(Ordering::SeqCst))
        {
            return Err(ErrorKind::BrokenPipe.into());
        }
        loop {
            match rustix::io::write(&self.file, bytes) {
                Err(Errno::AGAIN) => {
                    rustix::event::poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None)?;
                }
                result => return Ok(result?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Our standard input, for one or more runs of a program.
pub struct Stdin {
    stream: io::Stdin,
    is_terminal: bool,
    replay: Replay,
    has_ended: bool,
    failure: Option<io::Error>,
}

/// How a further run gets the same input.
enum Replay {
    Unwanted,
    Seek(u64),
    Kept(Vec<u8>),
    TooLong,
}

impl Stdin {
    pub fn new(is_for_several_runs: bool) -> Self {
        let stream = io::stdin();
        let replay = match rustix::fs::seek(&stream, SeekFrom::Current(0)) {
            _ if !is_for_several_runs => Replay::Unwanted,
            Ok(start) => Replay::Seek(start),
            // The program may never read it, and it may never end. So it is kept as it is read.
            Err(_) => Replay::Kept(Vec::new()),
        };
        Self {
            is_terminal: stream.is_terminal(),
            stream,
            replay,
            has_ended: false,
            failure: None,
        }
    }

    /// Starts over. Returns what a run must get ahead of whatever is still to be read.
    pub fn rewind(&mut self) -> Result<Vec<u8>> {
        let refuse = |problem| {
            Error::Config(format!(
                "cannot give standard input to another run: {problem}; redirect it from a file"
            ))
        };
        match &self.replay {
            Replay::Unwanted => Ok(Vec::new()),
            Replay::Seek(start) => {
                rustix::fs::seek(&self.stream, SeekFrom::Start(*start))
                    .map_err(|cause| refuse(cause.to_string()))?;
                self.has_ended = false;
                Ok(Vec::new())
            }
            Replay::Kept(bytes) => Ok(bytes.clone()),
            Replay::TooLong => Err(refuse(format!("it is over {} MiB", MAX_REPLAY >> 20))),
        }
    }

    /// A terminal would otherwise be asked for more after its Ctrl-D.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The error that the program has seen as the end of its input.
    pub fn take_failure(&mut self) -> Option<io::Error> {
        self.failure.take()
    }

    fn keep(&mut self, bytes: &[u8]) {
        if let Replay::Kept(kept) = &mut self.replay {
            kept.extend(bytes);
            if kept.len() > MAX_REPLAY {
                self.replay = Replay::TooLong;
            }
        }
    }
}

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // What is typed now is the shell's, and reading it would stop this process.
        if self.is_terminal && terminal::is_in_background(&self.stream) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let length = match rustix::io::read(&self.stream, &mut *buffer) {
            Ok(length) => length,
            Err(again @ (Errno::AGAIN | Errno::INTR)) => return Err(again.into()),
            // `nohup` gives an input that is open only for writing, and a terminal can hang up.
            Err(Errno::BADF) => 0,
            Err(_) if self.is_terminal => 0,
            Err(cause) => {
                self.failure = Some(cause.into());
                0
            }
        };
        self.has_ended = length == 0;
        self.keep(&buffer[..length]);
        Ok(length)
    }
}

impl AsFd for Stdin {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

pub fn outputs_are_one_file() -> bool {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    rustix::fs::fstat(io::stdout()).map(identity) == rustix::fs::fstat(io::stderr()).map(identity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pipe_is_waited_for_though_it_is_non_blocking() {
        let (reader, writer) = io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&writer, true).unwrap();
        let reading = std::thread::spawn(move || io::copy(&mut &reader, &mut io::sink()));
        Blocking::new(writer).write_all(&vec![0; 8 << 20]).unwrap();
        assert_eq!(reading.join().unwrap().unwrap(), 8 << 20);
    }
}
