//! One stream between a guest's socket and a Unix socket on the host, with its flow control.

use std::collections::VecDeque;
use std::io::Read;
use std::num::Wrapping;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use super::packet::{self, Header, Ports};

/// How much the guest may send ahead of what the host's socket has taken.
pub const WINDOW: u32 = 256 << 10;

/// The connection is over, or the guest has broken its rules.
pub struct Closed;

pub struct Connection {
    ports: Ports,
    socket: Arc<OwnedFd>,
    /// A packet without data that the guest is owed.
    owed: Option<u16>,

    from_guest: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    forwarded_as_reported: Wrapping<u32>,
    guest_shutdown: u32,

    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_window: u32,
    host_has_finished: bool,
}

impl Connection {
    pub fn accept(ports: Ports, socket: OwnedFd, request: &Header) -> Self {
        Self {
            ports,
            socket: Arc::new(socket),
            owed: Some(packet::RESPONSE),
            from_guest: VecDeque::new(),
            forwarded: Wrapping(0),
            forwarded_as_reported: Wrapping(0),
            guest_shutdown: 0,
            sent: Wrapping(0),
            guest_forwarded: Wrapping(request.fwd_cnt),
            guest_window: request.buf_alloc,
            host_has_finished: false,
        }
    }

    /// Takes a packet from the guest.
    pub fn receive(&mut self, header: &Header, mut data: impl Read) -> Result<(), Closed> {
        self.guest_forwarded = Wrapping(header.fwd_cnt);
        self.guest_window = header.buf_alloc;
        match header.op {
            packet::DATA if self.from_guest.len() + header.len as usize <= WINDOW as usize => {
                let mut bytes = vec![0; header.len as usize];
                data.read_exact(&mut bytes).map_err(|_| Closed)?;
                self.from_guest.extend(&bytes);
            }
            packet::SHUTDOWN => self.guest_shutdown |= header.flags,
            packet::CREDIT_REQUEST => self.owe_credit(),
            packet::CREDIT_UPDATE => {}
            _ => return Err(Closed),
        }
        Ok(())
    }

    /// Passes on as much of the guest's data as the host's socket takes.
    pub fn forward(&mut self) -> Result<(), Closed> {
        while let (bytes @ [_, ..], _) = self.from_guest.as_slices() {
            match net::send(
                &self.socket,
                bytes,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(length) => {
                    self.from_guest.drain(..length);
                    self.forwarded += u32::try_from(length).map_err(|_| Closed)?;
                }
                Err(Errno::AGAIN) => break,
                Err(_) => return Err(Closed),
            }
        }
        // Linux sends no more ahead than its own window, even if ours is larger.
        if (self.forwarded - self.forwarded_as_reported).0 > WINDOW.min(self.guest_window) / 4 {
            self.owe_credit();
        }
        if self.from_guest.is_empty() && self.guest_shutdown & packet::NO_MORE_SENDS != 0 {
            if self.guest_shutdown & packet::NO_MORE_RECEIVES != 0 {
                return Err(Closed);
            }
            _ = net::shutdown(&self.socket, Shutdown::Write);
        }
        Ok(())
    }

    /// The next packet for the guest, if there is one. Its data goes into `buffer`.
    pub fn next_packet(&mut self, buffer: &mut [u8]) -> Option<Header> {
        let mut header = match self.owed.take() {
            Some(op) => self.ports.to_guest(op),
            None => self.read_from_host(buffer)?,
        };
        (header.buf_alloc, header.fwd_cnt) = (WINDOW, self.forwarded.0);
        self.forwarded_as_reported = self.forwarded;
        Some(header)
    }

    fn read_from_host(&mut self, buffer: &mut [u8]) -> Option<Header> {
        let limit = buffer.len().min(self.credit() as usize);
        if limit == 0 {
            return None;
        }
        match net::recv(&self.socket, &mut buffer[..limit], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => None,
            Ok((0, _)) | Err(_) => {
                self.host_has_finished = true;
                Some(Header {
                    flags: packet::NO_MORE_SENDS,
                    ..self.ports.to_guest(packet::SHUTDOWN)
                })
            }
            Ok((length, _)) => {
                let len = u32::try_from(length).ok()?;
                self.sent += len;
                Some(Header {
                    len,
                    ..self.ports.to_guest(packet::DATA)
                })
            }
        }
    }

    /// How many bytes may go to the guest now.
    fn credit(&self) -> u32 {
        if self.host_has_finished || self.guest_shutdown & packet::NO_MORE_RECEIVES != 0 {
            return 0;
        }
        (self.guest_window).saturating_sub((self.sent - self.guest_forwarded).0)
    }

    fn owe_credit(&mut self) {
        self.owed.get_or_insert(packet::CREDIT_UPDATE);
    }
}
