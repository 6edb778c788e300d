//! The serial console: a 16550A at COM1.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{self, NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use crate::devices::event;
use crate::error::{Context, Result, printable};
use crate::runtime::{Lifecycle, Threads};
use crate::sandbox::Role;
use crate::sys::lock;

/// Enough for a panic's reason, which comes before its stack trace.
const TAIL_LINES: usize = 40;
const TAIL_BYTES: usize = 4096;

const DATA: u8 = 0;
const MODEM_CONTROL: u8 = 4;
const REQUEST_TO_SEND: u8 = 1 << 1;

pub struct Console {
    uart: Mutex<Serial<Interrupt, NoEvents, Output>>,
    /// Apart from the UART, so that it can be read while the output blocks.
    tail: Arc<Mutex<VecDeque<u8>>>,
    /// Signalled when the UART may take more input.
    receptive: EventFd,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ConsoleState(#[serde(with = "Uart")] SerialState);

#[derive(Deserialize, Serialize)]
#[serde(remote = "SerialState")]
struct Uart {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Console {
    pub fn new(
        interrupt: EventFd,
        writer: Box<dyn Write + Send>,
        state: &ConsoleState,
    ) -> Result<Self> {
        let tail = Arc::default();
        let output = Output {
            writer,
            tail: Arc::clone(&tail),
        };
        let uart = Serial::from_state(&state.0, Interrupt(interrupt), NoEvents, output);
        Ok(Self {
            uart: Mutex::new(
                uart.map_err(io::Error::other)
                    .context("set the serial port up")?,
            ),
            tail,
            receptive: event::new()?,
        })
    }

    pub fn save(&self) -> ConsoleState {
        ConsoleState(lock(&self.uart).state())
    }

    pub fn read(&self, register: u8) -> u8 {
        let value = lock(&self.uart).read(register);
        if register == DATA {
            _ = self.receptive.write(1);
        }
        value
    }

    pub fn write(&self, register: u8, value: u8) -> Result<()> {
        let written = lock(&self.uart).write(register, value);
        if register == MODEM_CONTROL {
            _ = self.receptive.write(1);
        }
        match written {
            Err(serial::Error::IOError(cause)) => Err(cause).context("write the guest's console"),
            _ => Ok(()),
        }
    }

    pub fn tail(&self) -> String {
        let text = printable(lock(&self.tail).make_contiguous());
        let lines: Vec<_> = text.lines().filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
    }

    pub fn feed_from(self: &Arc<Self>, input: OwnedFd, threads: &mut Threads) -> Result<()> {
        let console = Arc::clone(self);
        threads.spawn("console".into(), Role::Console, move |lifecycle| {
            console
                .feed(&input, lifecycle)
                .context("wait for the console's input")
        })
    }

    fn feed(&self, input: &OwnedFd, lifecycle: &Lifecycle) -> io::Result<()> {
        let mut buffer = [0; 1024];
        while let Some(length @ 1..) = lifecycle.read(input.as_fd(), &mut buffer)? {
            let mut pending = &buffer[..length];
            loop {
                _ = self.receptive.read();
                let taken = lifecycle.work().map_or(0, |_working| self.offer(pending));
                pending = &pending[taken..];
                if pending.is_empty() {
                    break;
                }
                if !lifecycle.poll(&[(event::borrow(&self.receptive), PollFlags::IN)])? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Returns how many bytes the UART took. It takes none until the guest raises RTS, which Linux
    /// does when the port is opened: its driver throws away whatever arrives before that.
    fn offer(&self, bytes: &[u8]) -> usize {
        let mut uart = lock(&self.uart);
        if uart.read(MODEM_CONTROL) & REQUEST_TO_SEND == 0 {
            return 0;
        }
        uart.enqueue_raw_bytes(bytes).unwrap_or(0)
    }
}

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

struct Output {
    writer: Box<dyn Write + Send>,
    tail: Arc<Mutex<VecDeque<u8>>>,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.writer.write(bytes)?;
        let mut tail = lock(&self.tail);
        tail.extend(bytes.iter().take(written));
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
