//! One client of the API.

use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::mpsc::Receiver;

use rustix::event::{PollFd, PollFlags};

use super::Answer;
use crate::http::{self, Decoder, Event};
use crate::{Reply, Request};

/// Nothing more is read until the last reply has been taken, so a client's memory is bounded.
pub struct Connection {
    stream: UnixStream,
    /// Gone after the last reply. Input is then thrown away, so that a client can finish sending
    /// a refused body and go on to read why.
    decoder: Option<Decoder>,
    /// The decoder may hold another request.
    is_undecoded: bool,
    /// The reply to the last request, while it is being worked out.
    /// The mutex only keeps the server `Sync`.
    deferred: Option<Mutex<Receiver<Reply>>>,
    output: Vec<u8>,
    /// What [`awaited`](Self::awaited) asks for has happened.
    pub is_ready: bool,
}

impl Connection {
    pub fn new(stream: UnixStream, max_body_size: usize) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            decoder: Some(Decoder::new(max_body_size)),
            is_undecoded: false,
            deferred: None,
            output: Vec::new(),
            // Most clients have sent their request by now.
            is_ready: true,
        })
    }

    /// Whether a turn could do something without the socket's help.
    pub fn has_backlog(&self) -> bool {
        self.is_undecoded && self.output.is_empty() && self.deferred.is_none()
    }

    /// Makes a deferred reply the output, if it has come.
    pub fn collect_reply(&mut self) {
        let receiver = self.deferred.as_mut().and_then(|it| it.get_mut().ok());
        if let Some(reply) = receiver.and_then(|it| it.try_recv().ok()) {
            self.deferred = None;
            self.output = http::encode(reply, self.decoder.is_none());
        }
    }

    pub fn awaited(&self) -> PollFd<'_> {
        if self.deferred.is_some() {
            // A hang-up is reported even so.
            return PollFd::new(&self.stream, PollFlags::empty());
        }
        if self.output.is_empty() {
            PollFd::new(&self.stream, PollFlags::IN)
        } else {
            PollFd::new(&self.stream, PollFlags::OUT)
        }
    }

    /// Returns whether a request was answered. An error ends the connection.
    pub fn take_turn(&mut self, answer: impl FnOnce(&Request) -> Answer) -> io::Result<bool> {
        let is_ready = mem::take(&mut self.is_ready);
        if self.deferred.is_some() {
            return if is_ready {
                Err(ErrorKind::BrokenPipe.into())
            } else {
                Ok(false)
            };
        }
        if !self.output.is_empty() {
            if is_ready {
                self.send()?;
            }
            return Ok(false);
        }
        if is_ready && !self.is_undecoded {
            self.receive()?;
        }
        let (true, Some(decoder)) = (mem::take(&mut self.is_undecoded), &mut self.decoder) else {
            return Ok(false);
        };
        let (output, is_last) = match decoder.next() {
            Ok(None) => return Ok(false),
            Ok(Some(Event::Expectation)) => (http::CONTINUE.into(), false),
            Ok(Some(Event::Request(request))) => {
                let is_last = request.is_last;
                match answer(&request) {
                    Answer::Now(reply) => (http::encode_for(&request, reply), is_last),
                    Answer::Later(reply) => {
                        self.deferred = Some(Mutex::new(reply));
                        (Vec::new(), is_last)
                    }
                }
            }
            Err(fault) => (http::encode(Err(fault), true), true),
        };
        self.output = output;
        self.is_undecoded = !is_last;
        self.decoder.take_if(|_| is_last);
        if self.deferred.is_some() {
            return Ok(true);
        }
        self.send()?;
        Ok(!is_last)
    }

    fn receive(&mut self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        match unless_blocked(self.stream.read(&mut buffer))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Some(length) => {
                if let Some(decoder) = &mut self.decoder {
                    decoder.push(&buffer[..length]);
                    self.is_undecoded = true;
                }
            }
            None => {}
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        let sent = unless_blocked(self.stream.write(&self.output))?;
        self.output.drain(..sent.unwrap_or(0));
        if self.output.is_empty() && self.decoder.is_none() {
            self.stream.shutdown(Shutdown::Write)?;
        }
        Ok(())
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
