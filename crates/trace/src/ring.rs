//! A perf event's ring buffer.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr, slice};

use perf_event_open_sys::bindings::perf_event_mmap_page;

const PAGE: usize = 4096;

#[derive(Debug)]
pub struct Ring {
    control: *mut perf_event_mmap_page,
    /// The size of the data, which follows the control page.
    size: usize,
}

impl Ring {
    /// The size of the smallest ring that holds `bytes`.
    pub fn size_for(bytes: usize) -> usize {
        bytes.max(PAGE).next_power_of_two()
    }

    pub fn map(event: &File, size: usize) -> io::Result<Self> {
        // Being writable tells the kernel not to overwrite what has not been read.
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let (length, event) = (PAGE + size, event.as_raw_fd());
        // SAFETY: A new mapping at an address of the kernel's choice disturbs nothing.
        let control =
            unsafe { libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, event, 0) };
        if control == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let control = control.cast();
        Ok(Self { control, size })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The count of bytes that the kernel has ever written.
    pub fn head(&self) -> &AtomicU64 {
        // SAFETY: The field is aligned, lives as long as the mapping, and is only accessed whole.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.control).data_head) }
    }

    fn tail(&self) -> &AtomicU64 {
        // SAFETY: As for the head.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.control).data_tail) }
    }

    /// Takes out all that has been written.
    #[expect(clippy::cast_possible_truncation, reason = "x86-64 only")]
    pub fn drain(&mut self) -> Vec<u8> {
        let head = self.head().load(Ordering::Acquire);
        let tail = self.tail().load(Ordering::Relaxed);
        let (start, length) = (tail as usize % self.size, (head - tail) as usize);
        let before_wrap = length.min(self.size - start);
        // SAFETY: The kernel keeps the head within `size` of the tail, so both parts are in the
        // mapping, and it leaves them alone until the tail moves.
        let bytes = unsafe {
            let data = self.control.cast::<u8>().add(PAGE);
            [
                slice::from_raw_parts(data.add(start), before_wrap),
                slice::from_raw_parts(data, length - before_wrap),
            ]
            .concat()
        };
        self.tail().store(head, Ordering::Release);
        bytes
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: This is the whole mapping, and nothing borrows from it any more.
        unsafe { libc::munmap(self.control.cast(), PAGE + self.size) };
    }
}
