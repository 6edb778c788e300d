//! Opens and reads the perf events that the host asks for.
//!
//! The events are opened on the thread that starts the program. The program inherits them, and its
//! `exec` enables them. So they count the whole program and its children, but not the agent.

use std::cell::Cell;
use std::ffi::c_long;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use tallyvm_protocol::{Kind, MAX_PAYLOAD, send};

use crate::ffi::{
    self, MAP_SHARED, PERF_FLAG_FD_CLOEXEC, PERF_FORMAT_LOST, PROT_READ, PROT_WRITE,
    SYS_perf_event_open,
};
use crate::sys;

const THIS_THREAD: c_long = 0;
const ANY_CPU: c_long = -1;
const NO_GROUP: c_long = -1;

const PAGE_SIZE: usize = 4096;
const RING_SIZE: usize = 128 * PAGE_SIZE;
/// The offsets of `data_head` and `data_tail` in `struct perf_event_mmap_page`.
const DATA_HEAD: usize = 1024;
const DATA_TAIL: usize = 1032;
/// No record is larger, because its header holds its size in 16 bits.
const MAX_RECORD: usize = 1 << 16;
/// The offset of `read_format` in `struct perf_event_attr`.
const READ_FORMAT: usize = 32;

const MAX_STACK_SETTING: &str = "/proc/sys/kernel/perf_event_max_stack";
const LINUX_MAX_STACK: u32 = 127;
/// Recursive programs and interpreters have deeper stacks than Linux's default allows. This many
/// frames still fit in a sample of 8 KiB.
const RAISED_MAX_STACK: u32 = 1000;

#[derive(Default)]
pub struct Events {
    counters: Vec<File>,
    pub rings: Vec<Ring>,
    /// The most frames that the kernel records of a stack. It is `None` if nothing is sampled.
    max_stack: Option<u32>,
}

/// A sampling event on one CPU, with its ring buffer.
pub struct Ring {
    pub event: File,
    mapping: *mut u8,
    /// Whether the buffer has ever been so full that the kernel may have dropped a record.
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

    /// Sends the remaining samples and the final counts, once the program has exited.
    pub fn send_results(&self, host: &File) -> io::Result<()> {
        if let Some(max_stack) = self.max_stack {
            self.send_records(host)?;
            send(host, Kind::MaxStack, &max_stack.to_le_bytes())?;
            self.send_losses(host)?;
        }
        for mut counter in &self.counters {
            let mut reading = [0; 64];
            let length = counter.read(&mut reading)?;
            send(host, Kind::Counted, &reading[..length])?;
        }
        Ok(())
    }

    /// Sends the number of lost records. The kernel reports a loss in the ring only together with
    /// the next record, and none follows once the program has exited.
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

/// Lists every CPU, even those that are isolated, offline or outside the agent's affinity, because
/// the program may still come to run on them.
fn all_cpus() -> io::Result<Vec<c_long>> {
    let mut cpus = Vec::new();
    for entry in fs::read_dir("/sys/devices/system/cpu")? {
        let name = entry?.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("cpu"));
        cpus.extend(number.and_then(|number| number.parse::<c_long>().ok()));
    }
    Ok(cpus)
}

/// Raises the kernel's limit on stack depth, unless the user has changed it. Returns the limit.
fn raise_max_stack() -> u32 {
    let setting = fs::read_to_string(MAX_STACK_SETTING).unwrap_or_default();
    let limit = setting.trim().parse().unwrap_or(LINUX_MAX_STACK);
    // The write fails while any event is sampling stacks.
    if limit == LINUX_MAX_STACK
        && fs::write(MAX_STACK_SETTING, RAISED_MAX_STACK.to_string()).is_ok()
    {
        return RAISED_MAX_STACK;
    }
    limit
}

/// Opens an event that counts its lost records, or a plain one on kernels before Linux 6.0.
fn open_sampling(attributes: &[u8], cpu: c_long) -> io::Result<File> {
    let mut counting_losses = attributes.to_vec();
    counting_losses.resize(PAGE_SIZE, 0);
    counting_losses[READ_FORMAT] |= PERF_FORMAT_LOST;
    open(&counting_losses, cpu).or_else(|_| open(attributes, cpu))
}

fn open(attributes: &[u8], cpu: c_long) -> io::Result<File> {
    // Linux reads as many bytes as the structure's `size` field says, up to a page, and may write a
    // corrected size back.
    let mut page = attributes.to_vec();
    page.resize(PAGE_SIZE, 0);
    // SAFETY: the kernel reads and writes only within `page`, and returns a new descriptor or -1.
    unsafe {
        sys::own_fd(ffi::syscall(
            SYS_perf_event_open,
            page.as_mut_ptr(),
            THIS_THREAD,
            cpu,
            NO_GROUP,
            PERF_FLAG_FD_CLOEXEC,
        ))
    }
}

impl Ring {
    fn map(event: File) -> io::Result<Self> {
        let size = PAGE_SIZE + RING_SIZE;
        let protection = PROT_READ | PROT_WRITE;
        let fd = event.as_raw_fd();
        // SAFETY: the kernel chooses the address, so nothing of ours is replaced.
        let mapping = unsafe { ffi::mmap(ptr::null_mut(), size, protection, MAP_SHARED, fd, 0) };
        if mapping.addr() == usize::MAX {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            event,
            mapping,
            was_full: Cell::new(false),
        })
    }

    /// Returns the number of lost records, or `None` if the event does not count them.
    fn lost(&self) -> Option<u64> {
        let mut reading = [0; 16];
        let mut event = &self.event;
        let length = event.read(&mut reading).ok()?;
        let lost = reading[..length].get(8..)?;
        Some(u64::from_le_bytes(lost.try_into().ok()?))
    }

    fn position(&self, offset: usize) -> &AtomicUsize {
        // SAFETY: both offsets are of aligned words in the first page, which `self` keeps mapped.
        unsafe { AtomicUsize::from_ptr(self.mapping.add(offset).cast()) }
    }

    /// Sends all the records in the buffer. One record may be split between two frames.
    fn drain(&self, host: &File) -> io::Result<()> {
        let head = self.position(DATA_HEAD).load(Ordering::Acquire);
        let old_tail = self.position(DATA_TAIL).load(Ordering::Relaxed);
        let mut tail = old_tail;
        while tail != head {
            let start = tail % RING_SIZE;
            let length = (head - tail).min(RING_SIZE - start).min(MAX_PAYLOAD);
            // SAFETY: the range is in the ring, and the kernel leaves it alone until the tail moves.
            let bytes =
                unsafe { slice::from_raw_parts(self.mapping.add(PAGE_SIZE + start), length) };
            send(host, Kind::Records, bytes)?;
            tail += length;
        }
        // The kernel has gone on writing meanwhile, so the buffer is at its fullest now.
        let used = self.position(DATA_HEAD).load(Ordering::Acquire) - old_tail;
        if used > RING_SIZE - MAX_RECORD {
            self.was_full.set(true);
        }
        self.position(DATA_TAIL).store(tail, Ordering::Release);
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        unsafe { ffi::munmap(self.mapping, PAGE_SIZE + RING_SIZE) };
    }
}
