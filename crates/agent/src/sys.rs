//! The system calls that the standard library does not wrap.

use std::ffi::{CString, c_char, c_int, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;

const AF_VSOCK: u16 = 40;
const SOCK_STREAM: c_int = 1;
const SOCK_CLOEXEC: c_int = 0o2_000_000;
const VMADDR_CID_HOST: u32 = 2;
const SIGKILL: c_int = 9;
const STDERR_FILENO: c_int = 2;
const RB_POWER_OFF: c_int = 0x4321_fedc;
pub const MS_RDONLY: c_ulong = 1;
pub const MS_REMOUNT: c_ulong = 1 << 5;
pub const MS_BIND: c_ulong = 1 << 12;
pub const MS_MOVE: c_ulong = 1 << 13;
pub const MS_SILENT: c_ulong = 1 << 15;

#[repr(C)]
struct VsockAddress {
    family: u16,
    reserved: u16,
    port: u32,
    cid: u32,
    zero: u32,
}

// SAFETY: these are the C library's signatures, and those marked safe take no raw pointer.
unsafe extern "C" {
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    safe fn wait(status: &mut c_int) -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn tcdrain(fd: c_int) -> c_int;
    safe fn reboot(command: c_int) -> c_int;
    pub safe fn sync();
    fn connect(fd: c_int, address: *const VsockAddress, length: u32) -> c_int;
    #[link_name = "mount"]
    fn c_mount(
        source: *const c_char,
        target: *const c_char,
        kind: *const c_char,
        flags: c_ulong,
        data: *const c_void,
    ) -> c_int;
}

pub fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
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

pub fn connect_to_host(port: u32) -> io::Result<File> {
    let fd = check(socket(AF_VSOCK.into(), SOCK_STREAM | SOCK_CLOEXEC, 0))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let stream = unsafe { File::from_raw_fd(fd) };
    let address = VsockAddress {
        family: AF_VSOCK,
        reserved: 0,
        port,
        cid: VMADDR_CID_HOST,
        zero: 0,
    };
    // SAFETY: `address` is a `struct sockaddr_vm`, which has 16 bytes.
    check(unsafe { connect(stream.as_raw_fd(), &address, 16) })?;
    Ok(stream)
}

/// Reaps children, orphans included, until `pid` ends. Returns its wait status.
pub fn reap_until(pid: u32) -> io::Result<i32> {
    let mut status = 0;
    while check(wait(&mut status))?.cast_unsigned() != pid {}
    Ok(status)
}

pub fn kill_all_but_init() {
    kill(-1, SIGKILL);
}

/// Waits until no other process is left.
pub fn reap_all() {
    while wait(&mut 0) >= 0 {}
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
