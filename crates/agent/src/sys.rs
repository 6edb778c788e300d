//! Wrappers for the system calls that the standard library lacks, and helpers for their errors.

use std::ffi::{CString, c_int, c_long, c_short, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::ffi::{
    self, EIO, F_SETFL, MODULE_INIT_COMPRESSED_FILE, O_NONBLOCK, RB_POWER_OFF, RLIMIT_NOFILE,
    STDERR_FILENO, SYS_finit_module, pollfd, rlimit,
};

/// Turns a C function's negative result into the error in `errno`.
pub fn check(result: impl Into<c_long>) -> io::Result<c_int> {
    match result.into().try_into() {
        Ok(result @ 0..) => Ok(result),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Takes ownership of the descriptor that a call has returned, or returns the call's error.
///
/// # Safety
///
/// `result` must be negative, or a new descriptor that nothing else owns.
pub unsafe fn own_fd(result: impl Into<c_long>) -> io::Result<File> {
    let fd = check(result)?;
    // SAFETY: the caller promises that nothing else owns the descriptor.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// Encodes the error's `errno` for a frame. An error without one becomes `EIO`.
pub fn errno_bytes(error: &io::Error) -> [u8; 4] {
    error.raw_os_error().unwrap_or(EIO).to_le_bytes()
}

fn c_path(path: impl AsRef<Path>) -> io::Result<CString> {
    Ok(CString::new(path.as_ref().as_os_str().as_bytes())?)
}

pub fn mount(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    kind: &str,
    flags: c_ulong,
    options: &str,
) -> io::Result<()> {
    let source = c_path(source)?;
    let target = c_path(target)?;
    let kind = CString::new(kind)?;
    let options = CString::new(options)?;
    // SAFETY: the four strings end in a NUL, and outlive the call.
    check(unsafe {
        ffi::mount(
            source.as_ptr(),
            target.as_ptr(),
            kind.as_ptr(),
            flags,
            options.as_ptr().cast(),
        )
    })?;
    Ok(())
}

pub fn statfs(path: impl AsRef<Path>) -> io::Result<ffi::statfs> {
    let path = c_path(path)?;
    let mut result = ffi::statfs::default();
    // SAFETY: the path ends in a NUL and outlives the call, and `result` is a whole `statfs`.
    check(unsafe { ffi::statfs(path.as_ptr(), &mut result) })?;
    Ok(result)
}

/// Sets the limits that systemd gives its services. Init starts with a hard limit of 4,096, which
/// is lower than servers expect.
pub fn raise_limit_on_open_files() {
    let limits = rlimit {
        rlim_cur: 1024,
        rlim_max: 512 * 1024,
    };
    ffi::setrlimit(RLIMIT_NOFILE, &limits);
}

/// Loads a kernel module. The kernel decompresses it unless its name ends in `.ko`.
pub fn load_module(path: &Path) -> io::Result<()> {
    let is_plain = path.extension().is_some_and(|end| end == "ko");
    let flags = if is_plain {
        0
    } else {
        MODULE_INIT_COMPRESSED_FILE
    };
    let file = File::open(path)?;
    // SAFETY: the only pointer is the module's parameters, a static string that ends in a NUL.
    check(unsafe { ffi::syscall(SYS_finit_module, file.as_raw_fd(), c"".as_ptr(), flags) })?;
    Ok(())
}

pub fn set_nonblocking(file: &File) -> io::Result<()> {
    // SAFETY: `F_SETFL` takes an integer, and touches no memory.
    check(unsafe { ffi::fcntl(file.as_raw_fd(), F_SETFL, O_NONBLOCK) })?;
    Ok(())
}

impl pollfd {
    /// An entry without a file is never ready, because `poll` skips negative descriptors.
    pub fn new(file: Option<&impl AsRawFd>, events: c_short) -> Self {
        Self {
            fd: file.map_or(-1, AsRawFd::as_raw_fd),
            events,
            revents: 0,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.revents != 0
    }
}

/// Waits until at least one entry is ready.
pub fn poll(fds: &mut [pollfd]) -> io::Result<()> {
    // SAFETY: the pointer and the count describe the slice.
    check(unsafe { ffi::poll(fds.as_mut_ptr(), fds.len(), -1) })?;
    Ok(())
}

/// Whether `file` can be read without waiting.
pub fn is_readable(file: &File) -> io::Result<bool> {
    let mut entry = pollfd::new(Some(file), ffi::POLLIN);
    // SAFETY: the pointer is to the one entry that the call is told of.
    check(unsafe { ffi::poll(&raw mut entry, 1, 0) })?;
    Ok(entry.is_ready())
}

/// Powers off once the console has sent what was written to it.
pub fn power_off() {
    ffi::tcdrain(STDERR_FILENO);
    ffi::reboot(RB_POWER_OFF);
}

/// Returns a function for `map_err` that puts `action` in front of an error's message.
pub fn context(action: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{action}: {error}"))
}
