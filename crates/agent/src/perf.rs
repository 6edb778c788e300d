//! A program's perf events, as the host has described them.
//!
//! They are opened on the thread that starts the program, which inherits them and enables them by
//! its `exec`. So they count all of it and of its children, and nothing of the agent.

use std::ffi::{c_int, c_long, c_ulong};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice, thread};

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
}

/// A sampling event on one CPU.
pub struct Ring {
    pub event: File,
    mapping: *mut u8,
}

impl Events {
    pub fn add(&mut self, kind: Kind, attributes: &[u8]) -> io::Result<()> {
        if kind == Kind::Count {
            self.counters.push(open(attributes, ANY_CPU)?);
            return Ok(());
        }
        // Linux gives an inherited event a ring only if it is for one CPU.
        for cpu in (0..).take(thread::available_parallelism()?.get()) {
            self.rings.push(Ring::map(open(attributes, cpu)?)?);
        }
        Ok(())
    }

    pub fn send_records(&self, host: &File) -> io::Result<()> {
        self.rings.iter().try_for_each(|ring| ring.drain(host))
    }

    pub fn send_counts(&self, host: &File) -> io::Result<()> {
        self.counters.iter().try_for_each(|mut counter| {
            let mut reading = [0; 64];
            let length = counter.read(&mut reading)?;
            send(host, Kind::Counted, &reading[..length])
        })
    }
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
        Ok(Self { event, mapping })
    }

    fn position(&self, offset: usize) -> &AtomicUsize {
        // SAFETY: both positions are aligned words of the first page, which lives as long as `self`.
        unsafe { AtomicUsize::from_ptr(self.mapping.add(offset).cast()) }
    }

    /// Sends whole records, though a frame may end in the middle of one.
    fn drain(&self, host: &File) -> io::Result<()> {
        let head = self.position(HEAD).load(Ordering::Acquire);
        let mut tail = self.position(TAIL).load(Ordering::Relaxed);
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
