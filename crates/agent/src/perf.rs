//! A program's perf events, as the host has described them.
//!
//! They are opened on the thread that starts the program, which inherits them and enables them by
//! its `exec`. So they count all of it and of its children, and nothing of the agent.

use std::cell::Cell;
use std::ffi::{c_int, c_long, c_ulong};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use crate::protocol::{self, Kind, send};
use crate::sys;

const SYS_PERF_EVENT_OPEN: c_long = 298;
const PERF_FLAG_FD_CLOEXEC: c_ulong = 8;
const ANY_CPU: c_long = -1;
const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;

const PAGE: usize = 4096;
const RING_SIZE: usize = 128 * PAGE;
/// Where `struct perf_event_mmap_page` has `data_head` and `data_tail`.
const HEAD: usize = 1024;
const TAIL: usize = 1032;
/// A record has its size in 16 bits.
const MAX_RECORD: usize = 1 << 16;
/// Where `struct perf_event_attr` has `read_format`.
const READ_FORMAT: usize = 32;
const PERF_FORMAT_LOST: u8 = 1 << 4;

const MAX_STACK_SETTING: &str = "/proc/sys/kernel/perf_event_max_stack";
const LINUX_MAX_STACK: u32 = 127;
/// Recursive programs and interpreters go past Linux's default. A sample still has only 8 KiB.
const RAISED_MAX_STACK: u32 = 1000;

// SAFETY: these are the C library's signatures.
unsafe extern "C" {
    fn mmap(at: *mut u8, size: usize, access: c_int, flags: c_int, fd: c_int, from: i64)
    -> *mut u8;
    fn munmap(at: *mut u8, size: usize) -> c_int;
}

#[derive(Default)]
pub struct Events {
    counters: Vec<File>,
    pub rings: Vec<Ring>,
    /// The frames at which the kernel cuts a stack, if anything is sampled.
    max_stack: Option<u32>,
}

/// A sampling event on one CPU.
pub struct Ring {
    pub event: File,
    mapping: *mut u8,
    /// Whether it may ever have had no room for a record.
    was_full: Cell<bool>,
}

impl Events {
    pub fn add(&mut self, kind: Kind, attributes: &[u8]) -> io::Result<()> {
        if kind == Kind::Count {
            self.counters.push(open(attributes, ANY_CPU)?);
            return Ok(());
        }
        self.max_stack = Some(raise_max_stack());
        // Linux gives an inherited event a ring only if it is for one CPU.
        for cpu in all_cpus()? {
            self.rings.push(Ring::map(open_sampling(attributes, cpu)?)?);
        }
        Ok(())
    }

    pub fn send_records(&self, host: &File) -> io::Result<()> {
        self.rings.iter().try_for_each(|ring| ring.drain(host))
    }

    /// All that is left to say once the program has ended.
    pub fn send_results(&self, host: &File) -> io::Result<()> {
        if let Some(max_stack) = self.max_stack {
            self.send_records(host)?;
            send(host, Kind::MaxStack, &max_stack.to_le_bytes())?;
            self.send_losses(host)?;
        }
        self.counters.iter().try_for_each(|mut counter| {
            let mut reading = [0; 64];
            let length = counter.read(&mut reading)?;
            send(host, Kind::Counted, &reading[..length])
        })
    }

    /// A ring tells of a loss only ahead of its next record, which after the end never comes.
    fn send_losses(&self, host: &File) -> io::Result<()> {
        match self.rings.iter().map(Ring::lost).sum::<Option<u64>>() {
            Some(lost) => send(host, Kind::Lost, &lost.to_le_bytes()),
            None if self.rings.iter().any(|ring| ring.was_full.get()) => {
                send(host, Kind::Lost, &[])
            }
            None => Ok(()),
        }
    }
}

/// Also those that are isolated, offline or outside the agent's affinity: a program can get there.
fn all_cpus() -> io::Result<Vec<c_long>> {
    let mut cpus = Vec::new();
    for entry in fs::read_dir("/sys/devices/system/cpu")? {
        let name = entry?.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("cpu"));
        cpus.extend(number.and_then(|number| number.parse::<c_long>().ok()));
    }
    Ok(cpus)
}

/// Returns the limit. One that the user has chosen stays.
fn raise_max_stack() -> u32 {
    let setting = fs::read_to_string(MAX_STACK_SETTING).unwrap_or_default();
    let limit = setting.trim().parse().unwrap_or(LINUX_MAX_STACK);
    // Linux refuses while any event samples stacks.
    if limit == LINUX_MAX_STACK
        && fs::write(MAX_STACK_SETTING, RAISED_MAX_STACK.to_string()).is_ok()
    {
        return RAISED_MAX_STACK;
    }
    limit
}

/// Has the event count its lost records, which Linux can since 6.0.
fn open_sampling(attributes: &[u8], cpu: c_long) -> io::Result<File> {
    let mut counting_losses = attributes.to_vec();
    counting_losses.resize(PAGE, 0);
    counting_losses[READ_FORMAT] |= PERF_FORMAT_LOST;
    open(&counting_losses, cpu).or_else(|_| open(attributes, cpu))
}

fn open(attributes: &[u8], cpu: c_long) -> io::Result<File> {
    // Linux reads as much as the structure says that it has, up to a page, and may correct that.
    let mut page = attributes.to_vec();
    page.resize(PAGE, 0);
    let (this_thread, no_group): (c_long, c_long) = (0, -1);
    // SAFETY: the page is ours to change, and the call makes a descriptor.
    unsafe {
        sys::adopt(sys::syscall(
            SYS_PERF_EVENT_OPEN,
            page.as_mut_ptr(),
            this_thread,
            cpu,
            no_group,
            PERF_FLAG_FD_CLOEXEC,
        ))
    }
}

impl Ring {
    fn map(event: File) -> io::Result<Self> {
        let (size, fd) = (PAGE + RING_SIZE, event.as_raw_fd());
        // SAFETY: the kernel chooses the address, so nothing of ours is replaced.
        let mapping = unsafe { mmap(ptr::null_mut(), size, PROT_READ_WRITE, MAP_SHARED, fd, 0) };
        if mapping.addr() == usize::MAX {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            event,
            mapping,
            was_full: Cell::new(false),
        })
    }

    /// `None` if the event does not count them.
    fn lost(&self) -> Option<u64> {
        let mut reading = [0; 16];
        let length = (&self.event).read(&mut reading).ok()?;
        let lost = reading[..length].get(8..)?;
        Some(u64::from_le_bytes(lost.try_into().ok()?))
    }

    fn position(&self, offset: usize) -> &AtomicUsize {
        // SAFETY: both positions are aligned words of the first page, which lives as long as `self`.
        unsafe { AtomicUsize::from_ptr(self.mapping.add(offset).cast()) }
    }

    /// Sends whole records, though a frame may end in the middle of one.
    fn drain(&self, host: &File) -> io::Result<()> {
        let head = self.position(HEAD).load(Ordering::Acquire);
        let old_tail = self.position(TAIL).load(Ordering::Relaxed);
        let mut tail = old_tail;
        while tail != head {
            let start = tail % RING_SIZE;
            let length = (head - tail)
                .min(RING_SIZE - start)
                .min(protocol::MAX_PAYLOAD);
            // SAFETY: the range is within the ring, and the kernel leaves it alone until the tail moves.
            let bytes = unsafe { slice::from_raw_parts(self.mapping.add(PAGE + start), length) };
            send(host, Kind::Records, bytes)?;
            tail += length;
        }
        // The ring has gone on filling meanwhile.
        let used = self.position(HEAD).load(Ordering::Acquire) - old_tail;
        let is_full = used > RING_SIZE - MAX_RECORD;
        self.was_full.set(self.was_full.get() || is_full);
        self.position(TAIL).store(tail, Ordering::Release);
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        unsafe { munmap(self.mapping, PAGE + RING_SIZE) };
    }
}
