//! One stream between a guest's socket and a Unix socket on the host, with its flow control.

use std::collections::VecDeque;
use std::num::Wrapping;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use super::packet::{self, CLOSED, Header, NO_MORE_RECEIVES, NO_MORE_SENDS, Ports};

/// The connection must end at once.
pub struct Broken;

pub struct Connection {
    ports: Ports,
    socket: OwnedFd,
    /// The host has called, and the guest has yet to answer.
    is_connecting: bool,
    /// The caller has named a port, and expects a line in answer.
    pub expects_line: bool,
    /// A packet without data that the guest is owed.
    owed: Option<u16>,

    /// How much the guest may send ahead of what the host's socket has taken.
    window: u32,
    backlog: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    forwarded_as_reported: Wrapping<u32>,
    guest_shutdown: u32,
    /// The guest has forgotten it. It lasts until the host has taken the backlog.
    pub guest_has_reset: bool,

    may_be_readable: bool,
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_window: u32,
    host_shutdown: u32,
    host_shutdown_as_reported: u32,
}

impl Connection {
    /// Asks the guest to take the host's call.
    pub fn from_host(ports: Ports, socket: OwnedFd, window: u32) -> Self {
        Self {
            ports,
            socket,
            is_connecting: true,
            expects_line: true,
            owed: Some(packet::REQUEST),
            window,
            backlog: VecDeque::new(),
            forwarded: Wrapping(0),
            forwarded_as_reported: Wrapping(0),
            guest_shutdown: 0,
            guest_has_reset: false,
            may_be_readable: true,
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_window: 0,
            host_shutdown: 0,
            host_shutdown_as_reported: 0,
        }
    }

    /// Grants the guest's `request`.
    pub fn from_guest(request: &Header, socket: OwnedFd, window: u32) -> Self {
        Self {
            is_connecting: false,
            owed: Some(packet::RESPONSE),
            guest_forwarded: Wrapping(request.fwd_cnt),
            guest_window: request.buf_alloc,
            ..Self::from_host(request.guests_ports(), socket, window)
        }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    /// Both sides know all that they need to, so it can be forgotten.
    pub fn is_over(&self) -> bool {
        self.host_shutdown_as_reported == CLOSED || self.guest_has_reset && self.backlog.is_empty()
    }

    /// Takes a packet from the guest.
    pub fn receive(&mut self, header: &Header, data: &[u8]) -> Result<(), Broken> {
        self.guest_forwarded = Wrapping(header.fwd_cnt);
        self.guest_window = header.buf_alloc;
        match (header.op, self.is_connecting) {
            (packet::RESPONSE, true) if self.owed.is_none() => self.acknowledge_call()?,
            // Linux resets a closed socket after eight seconds. A slow reader still gets it all.
            (packet::RESET, _) => {
                self.guest_has_reset = true;
                self.guest_shuts_down(CLOSED);
            }
            (packet::DATA, false) => self.take_data(data)?,
            (packet::SHUTDOWN, false) => self.guest_shuts_down(header.flags & CLOSED),
            (packet::CREDIT_REQUEST, false) => self.owe(packet::CREDIT_UPDATE),
            (packet::CREDIT_UPDATE, false) => {}
            _ => return Err(Broken),
        }
        Ok(())
    }

    /// Takes news of the host's socket.
    pub fn notice(&mut self, events: EventFlags) -> Result<(), Broken> {
        if events.contains(EventFlags::HUP) {
            if self.is_connecting {
                return Err(Broken);
            }
            self.host_shutdown |= NO_MORE_RECEIVES;
        }
        self.may_be_readable |= events != EventFlags::OUT;
        self.forward_backlog();
        Ok(())
    }

    /// The next packet for the guest, if there is one. Its data goes into `buffer`.
    pub fn next_packet(&mut self, buffer: &mut [u8]) -> Option<Header> {
        if self.guest_has_reset {
            return None;
        }
        let mut header = match self.owed.take() {
            Some(op) => self.ports.to_guest(op),
            None => self
                .read_from_host(buffer)
                .or_else(|| self.report_shutdown())
                .or_else(|| self.report_credit())?,
        };
        (header.buf_alloc, header.fwd_cnt) = (self.window, self.forwarded.0);
        self.forwarded_as_reported = self.forwarded;
        Some(header)
    }

    fn acknowledge_call(&mut self) -> Result<(), Broken> {
        self.is_connecting = false;
        if !self.expects_line {
            return Ok(());
        }
        let line = format!("OK {}\n", self.ports.host);
        // Nothing has been sent yet, so there is room.
        (send(&self.socket, line.as_bytes()) == Ok(line.len()))
            .then_some(())
            .ok_or(Broken)
    }

    fn take_data(&mut self, mut data: &[u8]) -> Result<(), Broken> {
        let room = self.window as usize - self.backlog.len();
        if data.len() > room || self.guest_shutdown & NO_MORE_SENDS != 0 {
            return Err(Broken);
        }
        if self.backlog.is_empty() {
            let length = self.count_forwarded(send(&self.socket, data), data.len());
            data = &data[length..];
        }
        if !data.is_empty() {
            // Left to grow by itself, it could take twice the window.
            self.backlog.reserve_exact(room);
            self.backlog.extend(data);
        }
        Ok(())
    }

    fn guest_shuts_down(&mut self, flags: u32) {
        self.guest_shutdown |= flags;
        if flags & NO_MORE_RECEIVES != 0 {
            _ = net::shutdown(&self.socket, Shutdown::Read);
        }
        self.forward_backlog();
    }

    /// Passes on as much as the host's socket takes, and then the end if that has come.
    fn forward_backlog(&mut self) {
        while let (bytes @ [_, ..], _) = self.backlog.as_slices() {
            match self.count_forwarded(send(&self.socket, bytes), bytes.len()) {
                0 => return,
                length => drop(self.backlog.drain(..length)),
            }
        }
        self.backlog = VecDeque::new();
        if self.guest_shutdown & NO_MORE_SENDS != 0 {
            _ = net::shutdown(&self.socket, Shutdown::Write);
        }
    }

    /// Returns how many of the `offered` bytes are done with. A host that has stopped reading
    /// loses them, but what it wrote before still reaches the guest.
    fn count_forwarded(&mut self, outcome: Result<usize, Errno>, offered: usize) -> usize {
        let length = match outcome {
            Ok(length) => length,
            Err(Errno::AGAIN) => 0,
            Err(_) => {
                self.host_shutdown |= NO_MORE_RECEIVES;
                offered
            }
        };
        self.forwarded += u32::try_from(length).unwrap_or(self.window);
        length
    }

    fn read_from_host(&mut self, buffer: &mut [u8]) -> Option<Header> {
        let limit = buffer.len().min(self.credit() as usize);
        if limit == 0 || !self.may_be_readable {
            return None;
        }
        match net::recv(&self.socket, &mut buffer[..limit], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => self.may_be_readable = false,
            Ok((0, _)) | Err(_) => self.host_shutdown |= NO_MORE_SENDS,
            Ok((length, _)) => {
                let len = u32::try_from(length).ok()?;
                self.sent += len;
                // A driver need not volunteer more.
                if self.credit() == 0 {
                    self.owe(packet::CREDIT_REQUEST);
                }
                return Some(Header {
                    len,
                    ..self.ports.to_guest(packet::DATA)
                });
            }
        }
        None
    }

    fn report_shutdown(&mut self) -> Option<Header> {
        if self.guest_shutdown == CLOSED && self.backlog.is_empty() {
            self.host_shutdown_as_reported = CLOSED;
            return Some(self.ports.to_guest(packet::RESET));
        }
        // Nothing is left to read for a guest that listens no more, once the host has hung up.
        if self.guest_shutdown & self.host_shutdown & NO_MORE_RECEIVES != 0 {
            self.host_shutdown = CLOSED;
        }
        (self.host_shutdown != self.host_shutdown_as_reported).then(|| {
            self.host_shutdown_as_reported = self.host_shutdown;
            Header {
                flags: self.host_shutdown,
                ..self.ports.to_guest(packet::SHUTDOWN)
            }
        })
    }

    /// Linux never asks for credit. It sends no more ahead than its own window, even if ours is
    /// larger, and that can shrink at any time.
    fn report_credit(&self) -> Option<Header> {
        let threshold = self.window.min(self.guest_window) / 4;
        ((self.forwarded - self.forwarded_as_reported).0 > threshold)
            .then(|| self.ports.to_guest(packet::CREDIT_UPDATE))
    }

    /// How many bytes may go to the guest now.
    fn credit(&self) -> u32 {
        if self.host_shutdown & NO_MORE_SENDS != 0 || self.guest_shutdown & NO_MORE_RECEIVES != 0 {
            return 0;
        }
        self.guest_window
            .saturating_sub((self.sent - self.guest_forwarded).0)
    }

    /// Every packet carries our credit, so one that is already owed will do for an update.
    fn owe(&mut self, op: u16) {
        self.owed.get_or_insert(op);
    }
}

fn send(socket: &OwnedFd, bytes: &[u8]) -> Result<usize, Errno> {
    net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
}
