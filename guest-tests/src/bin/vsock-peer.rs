//! The guest's end of a vsock stream.
//!
//! `vsock-peer call PORT` joins its standard input and output to that port of the host.
//! `vsock-peer echo PORT` prints "listening", and then sends each caller's data back.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::{env, thread};

use libc::{c_int, sockaddr, socklen_t};
use rustix::net::{self, AddressFamily, Shutdown, SocketType};

type Attach = unsafe extern "C" fn(c_int, *const sockaddr, socklen_t) -> c_int;

fn check(result: c_int) -> io::Result<c_int> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

/// A socket that is bound or connected to the address.
fn socket(attach: Attach, cid: u32, port: u32) -> io::Result<File> {
    let socket = File::from(net::socket(AddressFamily::VSOCK, SocketType::STREAM, None)?);
    // SAFETY: zeros are a valid address, whose size is passed with it.
    unsafe {
        let address = libc::sockaddr_vm {
            svm_family: libc::AF_VSOCK.try_into().unwrap(),
            svm_cid: cid,
            svm_port: port,
            ..std::mem::zeroed()
        };
        let size = size_of_val(&address).try_into().unwrap();
        let address = (&raw const address).cast();
        check(attach(socket.as_raw_fd(), address, size))?;
        Ok(socket)
    }
}

/// In pieces as large as a packet can be.
fn copy(from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut from = io::BufReader::with_capacity(64 << 10, from);
    io::copy(&mut from, &mut to).and(to.flush())
}

fn call(port: u32) -> io::Result<()> {
    let host = socket(libc::connect, libc::VMADDR_CID_HOST, port)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            copy(io::stdin(), &host).unwrap();
            _ = net::shutdown(&host, Shutdown::Write);
        });
        copy(&host, io::stdout())
    })
}

fn echo(port: u32) -> io::Result<()> {
    let listener = socket(libc::bind, libc::VMADDR_CID_ANY, port)?;
    net::listen(&listener, libc::SOMAXCONN)?;
    println!("listening");
    loop {
        let caller = File::from(net::accept(&listener)?);
        thread::spawn(move || copy(&caller, &caller));
    }
}

fn main() -> io::Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    match &arguments[..] {
        [verb, port] if verb == "call" => call(port.parse().unwrap()),
        [verb, port] if verb == "echo" => echo(port.parse().unwrap()),
        _ => panic!("usage: vsock-peer call|echo PORT"),
    }
}
