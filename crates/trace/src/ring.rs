//! A perf event's ring buffer.
//!
//! The trampoline spins on `data_head` in assembly, so it needs that field's address. The `Sampler` of
//! `perf-event2` keeps the address private, and so cannot replace this reader.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr, slice};

use perf_event_open_sys::bindings::perf_event_mmap_page;
use rustix::mm::{self, MapFlags, ProtFlags};

const PAGE: usize = 4096;

/// The mapping through which the kernel hands over an event's records.
#[derive(Debug)]
pub struct Ring {
    /// Being a raw pointer, this also keeps a tracer on the thread that its event watches.
    control: *mut perf_event_mmap_page,
    /// The size of the data, which follows the control page.
    size: usize,
}

impl Ring {
    /// Returns the size of the smallest ring that holds `bytes`.
    pub fn size_for(bytes: usize) -> usize {
        bytes.max(PAGE).next_power_of_two()
    }

    /// Maps a ring for `size` bytes of records, a size that [`size_for`](Self::size_for) has given.
    ///
    /// # Safety
    ///
    /// `event` must be a perf event whose ring has no other reader.
    pub unsafe fn map(event: &File, size: usize) -> io::Result<Self> {
        // A writable mapping tells the kernel not to overwrite what has not been read.
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let length = PAGE + size;
        // SAFETY: A new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), length, access, MapFlags::SHARED, event, 0) }?;
        Ok(Self {
            control: start.cast(),
            size,
        })
    }

    /// Returns how many bytes of records the ring can hold.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns `data_head`, the number of bytes that the kernel has ever written.
    pub fn head(&self) -> &AtomicU64 {
        // SAFETY: The field is aligned, lives as long as the mapping, and is only accessed whole.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.control).data_head) }
    }

    fn tail(&self) -> &AtomicU64 {
        // SAFETY: The field is aligned, lives as long as the mapping, and is only accessed whole.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.control).data_tail) }
    }

    /// Removes and returns the records that the kernel has written since the last call.
    #[expect(clippy::cast_possible_truncation, reason = "x86-64 only")]
    pub fn drain(&mut self) -> Vec<u8> {
        let head = self.head().load(Ordering::Acquire);
        let tail = self.tail().load(Ordering::Relaxed);
        let start = tail as usize % self.size;
        let length = (head - tail) as usize;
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
        _ = unsafe { mm::munmap(self.control.cast(), PAGE + self.size) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_record_that_wraps_comes_out_whole_and_once() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * PAGE as u64).unwrap();
        // SAFETY: Only this test has the file, and it writes to it as the kernel would.
        let mut ring = unsafe { Ring::map(&file, PAGE) }.unwrap();
        let start = 3 * PAGE as u64 - 4;
        ring.tail().store(start, Ordering::Relaxed);
        file.write_all_at(b"abcd", 2 * PAGE as u64 - 4).unwrap();
        file.write_all_at(b"efgh", PAGE as u64).unwrap();
        ring.head().store(start + 8, Ordering::Release);

        assert_eq!(ring.drain(), b"abcdefgh");
        assert_eq!(ring.drain(), b"");
    }
}
