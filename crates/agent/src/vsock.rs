//! The vsock sockets over which the agent talks to the host.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::ffi::{
    self, AF_VSOCK, SOCK_CLOEXEC, SOCK_STREAM, VMADDR_CID_ANY, VMADDR_CID_HOST, sockaddr_vm,
};
use crate::sys::{check, own_fd};

/// The most connections that the host's vsock device can have.
const BACKLOG: c_int = 1024;
const ADDRESS_SIZE: u32 = 16;
const _: () = assert!(ADDRESS_SIZE as usize == size_of::<sockaddr_vm>());

fn address(cid: u32, port: u32) -> sockaddr_vm {
    sockaddr_vm {
        svm_family: AF_VSOCK,
        svm_port: port,
        svm_cid: cid,
        ..sockaddr_vm::default()
    }
}

fn new_socket() -> io::Result<File> {
    // SAFETY: `socket` returns a new descriptor or -1.
    unsafe { own_fd(ffi::socket(AF_VSOCK.into(), SOCK_STREAM | SOCK_CLOEXEC, 0)) }
}

pub fn listen(port: u32) -> io::Result<File> {
    let listener = new_socket()?;
    let address = address(VMADDR_CID_ANY, port);
    // SAFETY: the kernel reads `ADDRESS_SIZE` bytes, which is the size of `address`.
    check(unsafe { ffi::bind(listener.as_raw_fd(), &address, ADDRESS_SIZE) })?;
    check(ffi::listen(listener.as_raw_fd(), BACKLOG))?;
    Ok(listener)
}

/// Tells the host that the agent is listening, by connecting to it. The host acknowledges this by
/// refusing the connection.
pub fn notify_host(port: u32) -> io::Result<()> {
    let socket = new_socket()?;
    let address = address(VMADDR_CID_HOST, port);
    // SAFETY: the kernel reads `ADDRESS_SIZE` bytes, which is the size of `address`.
    match check(unsafe { ffi::connect(socket.as_raw_fd(), &address, ADDRESS_SIZE) }) {
        // A host that is slow, or has paused the machine, still sees the attempt later.
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(()),
        result => result.map(drop),
    }
}

/// Accepts a connection, but fails if it comes from one of the guest's own processes, which could
/// otherwise run anything as root.
pub fn accept_from_host(listener: &File) -> io::Result<File> {
    let fd = listener.as_raw_fd();
    let mut peer = sockaddr_vm::default();
    let mut size = ADDRESS_SIZE;
    // SAFETY: `size` is the size of `peer`, and `accept4` returns a new descriptor or -1.
    let stream = unsafe { own_fd(ffi::accept4(fd, &mut peer, &mut size, SOCK_CLOEXEC)) }?;
    if peer.svm_cid != VMADDR_CID_HOST {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(stream)
}
