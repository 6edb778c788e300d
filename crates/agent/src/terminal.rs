//! A pseudo-terminal for a program.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::ffi::{
    self, O_NOCTTY, STDIN_FILENO, TIOCGPTN, TIOCSCTTY, TIOCSPTLCK, TIOCSWINSZ, winsize,
};
use crate::sys::check;

/// What Ctrl-D sends.
pub const END_OF_INPUT: u8 = 4;

/// Returns the agent's end and the program's end. `size` is the payload of a `Terminal` frame.
pub fn open(size: &[u8]) -> io::Result<(File, File)> {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(O_NOCTTY);
    let controller = options.open("/dev/pts/ptmx")?;
    let mut number = 0_u32;
    // SAFETY: the first request reads one integer, and the second writes one.
    unsafe {
        check(ffi::ioctl(controller.as_raw_fd(), TIOCSPTLCK, &0_i32))?;
        check(ffi::ioctl(controller.as_raw_fd(), TIOCGPTN, &mut number))?;
    }
    resize(&controller, size)?;
    Ok((controller, options.open(format!("/dev/pts/{number}"))?))
}

pub fn resize(controller: &File, size: &[u8]) -> io::Result<()> {
    let ([rows, columns], []) = size.as_chunks() else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let size = winsize {
        ws_row: u16::from_le_bytes(*rows),
        ws_col: u16::from_le_bytes(*columns),
        ..winsize::default()
    };
    // SAFETY: the request reads one `winsize`.
    check(unsafe { ffi::ioctl(controller.as_raw_fd(), TIOCSWINSZ, &size) })?;
    Ok(())
}

/// Has the command lead a session whose controlling terminal is its standard input.
pub fn start_session(command: &mut Command) {
    let take_terminal = || {
        check(ffi::setsid())?;
        // SAFETY: the request takes an integer, and touches no memory.
        check(unsafe { ffi::ioctl(STDIN_FILENO, TIOCSCTTY, 0) })?;
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is safe after a fork.
    unsafe { command.pre_exec(take_terminal) };
}
