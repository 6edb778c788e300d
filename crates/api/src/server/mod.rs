//! The API's socket, served by one thread that never waits for any one client.

mod answer;
mod connection;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Reply, Request};
pub use answer::Answer;
use connection::Connection;

/// At this limit, a new client replaces the one that has gone longest without a complete request.
const MAX_CONNECTIONS: usize = 32;

/// How long to leave the listener alone when the process is out of descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(10);

/// An HTTP server on a Unix socket. Call [`wait`](Self::wait) and [`serve`](Self::serve) in turn.
pub struct Server {
    listener: UnixListener,
    max_body_size: usize,
    /// The one that was served longest ago is first.
    connections: Vec<Connection>,
    has_caller: bool,
    accept_failed: bool,
}

impl Server {
    /// Creates the socket, which must not exist, and listens on it.
    pub fn bind(path: &Path, max_body_size: usize) -> io::Result<Self> {
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            max_body_size,
            connections: Vec::new(),
            has_caller: false,
            accept_failed: false,
        })
    }

    /// Waits until there is work to do, one of `others` is readable, or `timeout` has passed.
    pub fn wait<'a>(
        &mut self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        mut timeout: Option<Duration>,
    ) -> io::Result<()> {
        let mut callers = PollFlags::IN;
        if std::mem::take(&mut self.accept_failed) {
            (callers, timeout) = (PollFlags::empty(), Some(ACCEPT_BACKOFF));
        }
        self.connections
            .iter_mut()
            .for_each(Connection::collect_reply);
        if self.connections.iter().any(Connection::has_backlog) {
            timeout = Some(Duration::ZERO);
        }
        let mut fds = vec![PollFd::new(&self.listener, callers)];
        fds.extend(self.connections.iter().map(Connection::awaited));
        for fd in others {
            fds.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        }
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, timeout.as_ref()))?;

        let ready = Vec::from_iter(fds.iter().map(|fd| !fd.revents().is_empty()));
        self.has_caller = ready[0];
        for (connection, &is_ready) in self.connections.iter_mut().zip(&ready[1..]) {
            connection.is_ready = is_ready;
        }
        Ok(())
    }

    /// Does the pending I/O for each client, and calls `answer` for at most one request from each.
    pub fn serve(&mut self, mut answer: impl FnMut(&Request) -> Reply) {
        self.serve_or_defer(|request| answer(request).into());
    }

    /// As [`serve`](Self::serve), but a reply may come later.
    pub fn serve_or_defer(&mut self, mut answer: impl FnMut(&Request) -> Answer) {
        if std::mem::take(&mut self.has_caller) {
            self.accept();
        }
        let mut served = Vec::new();
        for mut connection in std::mem::take(&mut self.connections) {
            match connection.take_turn(&mut answer) {
                Ok(true) => served.push(connection),
                Ok(false) => self.connections.push(connection),
                // The client has gone.
                Err(_) => {}
            }
        }
        self.connections.append(&mut served);
    }

    fn accept(&mut self) {
        let accepted = self
            .listener
            .accept()
            .and_then(|(stream, _)| Connection::new(stream, self.max_body_size));
        match accepted {
            Ok(connection) => {
                if self.connections.len() == MAX_CONNECTIONS {
                    self.connections.remove(0);
                }
                self.connections.push(connection);
            }
            Err(error) => self.accept_failed = error.kind() != ErrorKind::WouldBlock,
        }
    }
}
