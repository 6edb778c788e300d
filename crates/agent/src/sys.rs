//! The system calls that the standard library does not wrap.

use std::ffi::{CString, c_char, c_int, c_long, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::ptr;

const F_SETFL: c_int = 4;
const O_NONBLOCK: c_int = 0o4000;
const SYS_FINIT_MODULE: c_long = 313;
const MODULE_INIT_COMPRESSED_FILE: c_int = 4;
pub const ENODEV: i32 = 19;
pub const POLLIN: i16 = 1;
pub const POLLOUT: i16 = 4;
const STDERR_FILENO: c_int = 2;
const RB_POWER_OFF: c_int = 0x4321_fedc;
pub const MS_RDONLY: c_ulong = 1;
pub const MS_REMOUNT: c_ulong = 1 << 5;
pub const MS_BIND: c_ulong = 1 << 12;
pub const MS_MOVE: c_ulong = 1 << 13;
pub const MS_SILENT: c_ulong = 1 << 15;

/// A `struct pollfd`.
#[repr(C)]
pub struct Watch {
    fd: c_int,
    wanted: i16,
    found: i16,
}

// SAFETY: these are the C library's signatures, and those marked safe take no raw pointer.
unsafe extern "C" {
    safe fn tcdrain(fd: c_int) -> c_int;
    safe fn reboot(command: c_int) -> c_int;
    pub safe fn sync();
    pub fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    pub fn syscall(number: c_long, ...) -> c_long;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn poll(watches: *mut Watch, count: usize, timeout: c_int) -> c_int;
    #[link_name = "mount"]
    fn c_mount(
        source: *const c_char,
        target: *const c_char,
        kind: *const c_char,
        flags: c_ulong,
        data: *const c_void,
    ) -> c_int;
}

pub fn check(result: impl Into<c_long>) -> io::Result<c_int> {
    match result.into().try_into() {
        Ok(result @ 0..) => Ok(result),
        _ => Err(io::Error::last_os_error()),
    }
}

/// # Safety
///
/// `result` must come from a call that makes a descriptor.
pub unsafe fn adopt(result: impl Into<c_long>) -> io::Result<File> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    check(result).map(|fd| unsafe { File::from_raw_fd(fd) })
}

/// The error's number, as the protocol has it.
pub fn number(error: &io::Error) -> [u8; 4] {
    const EIO: i32 = 5;
    error.raw_os_error().unwrap_or(EIO).to_le_bytes()
}

pub fn mount(source: &str, target: &str, kind: &str, flags: c_ulong) -> io::Result<()> {
    let strings = [
        CString::new(source)?,
        CString::new(target)?,
        CString::new(kind)?,
    ];
    let [source, target, kind] = strings.each_ref().map(|string| string.as_ptr());
    // SAFETY: the strings are terminated and outlive the call, and `data` may be null.
    check(unsafe { c_mount(source, target, kind, flags, ptr::null()) }).map(drop)
}

/// The kernel decompresses it, if its name says so.
pub fn load_module(path: &Path) -> io::Result<()> {
    let is_plain = path.extension().is_some_and(|end| end == "ko");
    let flags = if is_plain {
        0
    } else {
        MODULE_INIT_COMPRESSED_FILE
    };
    let file = File::open(path)?;
    // SAFETY: the parameters are a terminated string.
    check(unsafe { syscall(SYS_FINIT_MODULE, file.as_raw_fd(), c"".as_ptr(), flags) }).map(drop)
}

pub fn set_nonblocking(file: &File) -> io::Result<()> {
    // SAFETY: this command takes an integer.
    check(unsafe { fcntl(file.as_raw_fd(), F_SETFL, O_NONBLOCK) }).map(drop)
}

impl Watch {
    /// Without a file it is never ready.
    pub fn new(file: Option<&impl AsRawFd>, wanted: i16) -> Self {
        Self {
            fd: file.map_or(-1, AsRawFd::as_raw_fd),
            wanted,
            found: 0,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.found != 0
    }
}

pub fn wait_for_any(watches: &mut [Watch]) -> io::Result<()> {
    // SAFETY: the pointer and the count describe the slice.
    check(unsafe { poll(watches.as_mut_ptr(), watches.len(), -1) }).map(drop)
}

/// Powers off once the console has sent what was written to it.
pub fn power_off() {
    tcdrain(STDERR_FILENO);
    reboot(RB_POWER_OFF);
}

/// Says what was being done when a call failed.
pub fn because(action: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{action}: {error}"))
}
