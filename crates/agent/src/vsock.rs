//! The agent's sockets.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::sys::{adopt, check};

const AF_VSOCK: u16 = 40;
const SOCK_STREAM: c_int = 1;
const SOCK_CLOEXEC: c_int = 0o2_000_000;
const VMADDR_CID_HOST: u32 = 2;
const VMADDR_CID_ANY: u32 = u32::MAX;
/// As many calls as the host's device can have.
const BACKLOG: c_int = 1024;

/// A `struct sockaddr_vm`.
#[repr(C)]
struct Address {
    family: u16,
    reserved: u16,
    port: u32,
    cid: u32,
    zero: u32,
}

const ADDRESS_SIZE: u32 = 16;

// SAFETY: these are the C library's signatures, and those marked safe take no pointer.
unsafe extern "C" {
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    #[link_name = "listen"]
    safe fn c_listen(fd: c_int, backlog: c_int) -> c_int;
    fn bind(fd: c_int, address: &Address, size: u32) -> c_int;
    fn connect(fd: c_int, address: &Address, size: u32) -> c_int;
    fn accept4(fd: c_int, address: &mut Address, size: &mut u32, flags: c_int) -> c_int;
}

fn address(cid: u32, port: u32) -> Address {
    Address {
        family: AF_VSOCK,
        reserved: 0,
        port,
        cid,
        zero: 0,
    }
}

fn new_socket() -> io::Result<File> {
    // SAFETY: the call makes a descriptor.
    unsafe { adopt(socket(AF_VSOCK.into(), SOCK_STREAM | SOCK_CLOEXEC, 0)) }
}

pub fn listen(port: u32) -> io::Result<File> {
    let (listener, address) = (new_socket()?, address(VMADDR_CID_ANY, port));
    // SAFETY: the size is the address's.
    check(unsafe { bind(listener.as_raw_fd(), &address, ADDRESS_SIZE) })?;
    check(c_listen(listener.as_raw_fd(), BACKLOG))?;
    Ok(listener)
}

/// Calls the host, whose refusal shows that it has heard.
pub fn knock(port: u32) -> io::Result<()> {
    let (socket, address) = (new_socket()?, address(VMADDR_CID_HOST, port));
    // SAFETY: the size is the address's.
    match check(unsafe { connect(socket.as_raw_fd(), &address, ADDRESS_SIZE) }) {
        // A host that is slow, or has paused the machine, gets the call all the same.
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(()),
        result => result.map(drop),
    }
}

/// Refuses the guest's own processes, which could otherwise run anything as root.
pub fn accept_from_host(listener: &File) -> io::Result<File> {
    let (fd, mut peer, mut size) = (listener.as_raw_fd(), address(0, 0), ADDRESS_SIZE);
    // SAFETY: the size is the address's, and the call makes a descriptor.
    let stream = unsafe { adopt(accept4(fd, &mut peer, &mut size, SOCK_CLOEXEC)) }?;
    match peer.cid {
        VMADDR_CID_HOST => Ok(stream),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    }
}
