//! The system calls that the standard library does not wrap.

use std::ffi::{CString, c_char, c_int, c_long, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const F_SETFL: c_int = 4;
pub const O_NONBLOCK: c_int = 0o4000;
const SYS_FINIT_MODULE: c_long = 313;
const MODULE_INIT_COMPRESSED_FILE: c_int = 4;
pub const ENOMEM: i32 = 12;
pub const ENODEV: i32 = 19;
pub const EINVAL: i32 = 22;
pub const EFBIG: i32 = 27;
pub const SIGKILL: c_int = 9;
const RLIMIT_NOFILE: c_int = 7;
pub const POLLIN: i16 = 1;
pub const POLLOUT: i16 = 4;
const STDERR_FILENO: c_int = 2;
const RB_POWER_OFF: c_int = 0x4321_fedc;
pub const MS_RDONLY: c_ulong = 1;
pub const MS_REMOUNT: c_ulong = 1 << 5;
pub const MS_BIND: c_ulong = 1 << 12;
pub const MS_MOVE: c_ulong = 1 << 13;
pub const MS_REC: c_ulong = 1 << 14;
pub const MS_SILENT: c_ulong = 1 << 15;

/// A `struct pollfd`.
#[repr(C)]
pub struct Watch {
    fd: c_int,
    wanted: i16,
    found: i16,
}

/// A `struct statfs`.
#[repr(C)]
pub struct FileSystem {
    pub magic: u64,
    pub block_size: u64,
    pub blocks: u64,
    pub free_blocks: u64,
    rest: [u64; 11],
}

// SAFETY: these are the C library's signatures, and those marked safe take no raw pointer.
unsafe extern "C" {
    safe fn tcdrain(fd: c_int) -> c_int;
    safe fn reboot(command: c_int) -> c_int;
    pub safe fn sync();
    safe fn setrlimit(resource: c_int, limits: &[u64; 2]) -> c_int;
    fn statfs(path: *const c_char, result: &mut FileSystem) -> c_int;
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
    let strings = [
        c_path(source)?,
        c_path(target)?,
        CString::new(kind)?,
        CString::new(options)?,
    ];
    let [source, target, kind, options] = strings.each_ref().map(|string| string.as_ptr());
    // SAFETY: the strings are terminated, and outlive the call.
    check(unsafe { c_mount(source, target, kind, flags, options.cast()) }).map(drop)
}

pub fn file_system(path: impl AsRef<Path>) -> io::Result<FileSystem> {
    let path = c_path(path)?;
    // SAFETY: the structure is made of integers.
    let mut result = unsafe { mem::zeroed() };
    // SAFETY: the path is terminated, and outlives the call.
    check(unsafe { statfs(path.as_ptr(), &mut result) }).and(Ok(result))
}

/// Init starts with a hard limit of 4,096, which no server sees elsewhere. These are systemd's.
pub fn raise_limit_on_open_files() {
    setrlimit(RLIMIT_NOFILE, &[1024, 512 * 1024]);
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
