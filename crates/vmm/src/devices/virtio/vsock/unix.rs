//! The host's side: Unix sockets, by Firecracker's protocol.
//!
//! The host calls the guest's port 52 by connecting to the path and sending `CONNECT 52\n`. The
//! guest's call to the host's port 52 goes to whoever listens at the path with `_52` added.

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_HANDSHAKE: usize = 32;

/// A client of the host's that has yet to say which port it wants.
pub struct PendingClient {
    pub socket: OwnedFd,
    handshake: Vec<u8>,
}

/// The caller has hung up, or said something else.
pub struct BadHandshake;

impl PendingClient {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            handshake: Vec::new(),
        }
    }

    /// Gives the port once the whole line has come. Whatever follows it stays in the socket.
    pub fn read_handshake(&mut self) -> Result<Option<u32>, BadHandshake> {
        while self.handshake.len() < MAX_HANDSHAKE {
            let mut byte = [0];
            match net::recv(&self.socket, &mut byte, RecvFlags::DONTWAIT) {
                Ok((1, _)) if byte == *b"\n" => {
                    return parse_handshake(&self.handshake)
                        .map(Some)
                        .ok_or(BadHandshake);
                }
                Ok((1, _)) => self.handshake.extend(byte),
                Err(Errno::AGAIN) => return Ok(None),
                _ => break,
            }
        }
        Err(BadHandshake)
    }
}

fn parse_handshake(line: &[u8]) -> Option<u32> {
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    let verb = words.next()?;
    let port = words.next()?.parse().ok()?;
    verb.eq_ignore_ascii_case("connect").then_some(port)
}

/// Takes the place of a socket on which nobody listens, such as an earlier machine's.
pub fn listen(path: &Path) -> io::Result<OwnedFd> {
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && connect(path).is_err_and(|errno| errno == Errno::CONNREFUSED)
    {
        fs::remove_file(path)?;
    }
    let listener = socket()?;
    net::bind(&listener, &SocketAddrUnix::new(path)?).map_err(|errno| match errno {
        Errno::ADDRINUSE => io::Error::new(
            io::ErrorKind::AddrInUse,
            "a file or a socket in use is there; remove it, or choose another path",
        ),
        other => other.into(),
    })?;
    net::listen(&listener, libc::SOMAXCONN)?;
    Ok(listener)
}

/// It does not wait, so a listener whose queue is full refuses.
pub fn connect_to_port(path: &Path, port: u32) -> Result<OwnedFd, Errno> {
    let mut path = path.as_os_str().to_owned();
    path.push(format!("_{port}"));
    connect(path.as_ref())
}

fn connect(path: &Path) -> Result<OwnedFd, Errno> {
    let socket = socket()?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}
