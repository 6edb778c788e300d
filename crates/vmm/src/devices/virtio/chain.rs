//! Descriptor chains, checked and turned into lists of buffers for the host's system calls.

use std::marker::PhantomData;
use std::mem;
use std::os::fd::{AsFd, AsRawFd};

use libc::iovec;
use rustix::io::{Errno, retry_on_intr};
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::bitmap::{Bitmap, BitmapSlice};
use vm_memory::{GuestMemoryBackend, VolatileSlice};

use super::{DriverFault, QUEUE_SIZE};
use crate::memory::GuestRam;

/// Room for the buffers of one chain at a time, so that taking one allocates nothing.
#[derive(Default)]
pub struct Chain(Vec<Piece>);

/// A request. Its two parts have less than 4 GiB together.
pub struct Buffers<'a> {
    pub head: u16,
    pub readable: Span<'a>,
    pub writable: Span<'a>,
}

/// A run of bytes that is scattered over the guest's memory.
#[derive(Default)]
pub struct Span<'a> {
    pieces: &'a mut [Piece],
    memory: PhantomData<&'a GuestRam>,
}

/// A buffer, as `readv` and `writev` take it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Piece(iovec);

// SAFETY: it is an address and a length. Only a `Span`, which vouches for them, goes there.
unsafe impl Send for Piece {}

impl Chain {
    /// Takes the next chain. If there is none, asks the driver to notify us when there is.
    pub fn pop<'a>(
        &'a mut self,
        queue: &mut Queue,
        memory: &'a GuestRam,
    ) -> Result<Option<Buffers<'a>>, DriverFault> {
        let mut chain = queue.iter(memory)?.next();
        if chain.is_none() && queue.enable_notification(memory)? {
            chain = Some(queue.iter(memory)?.next().ok_or(DriverFault)?);
        }
        chain.map(|chain| self.map(chain, memory)).transpose()
    }

    fn map<'a>(
        &'a mut self,
        chain: DescriptorChain<&GuestRam>,
        memory: &'a GuestRam,
    ) -> Result<Buffers<'a>, DriverFault> {
        let head = chain.head_index();
        let mut readable = 0;
        let mut is_writing = false;
        let mut is_whole = false;
        self.0.clear();
        // The iterator just stops at a loop, a stray index or 4 GiB: the chain is then not whole.
        for descriptor in chain.take(QUEUE_SIZE.into()) {
            if is_writing && !descriptor.is_write_only() {
                return Err(DriverFault);
            }
            (is_writing, is_whole) = (descriptor.is_write_only(), !descriptor.has_next());
            if descriptor.len() > 0 {
                let slice = memory.get_slice(descriptor.addr(), descriptor.len() as usize)?;
                if is_writing {
                    slice.bitmap().mark_dirty(0, slice.len());
                }
                self.0.push(Piece::new(slice));
                readable += usize::from(!is_writing);
            }
        }
        if !is_whole {
            return Err(DriverFault);
        }
        let (readable, writable) = self.0.split_at_mut(readable);
        // SAFETY: the pieces lie in `memory`, which is borrowed for as long.
        let (readable, writable) = unsafe { (Span::new(readable), Span::new(writable)) };
        Ok(Buffers {
            head,
            readable,
            writable,
        })
    }
}

impl Piece {
    pub fn new(slice: VolatileSlice<'_, impl BitmapSlice>) -> Self {
        Self(iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        })
    }
}

impl<'a> Span<'a> {
    /// # Safety
    ///
    /// The pieces must stay mapped for `'a`, with no Rust reference into them.
    pub unsafe fn new(pieces: &'a mut [Piece]) -> Self {
        Self {
            pieces,
            memory: PhantomData,
        }
    }

    pub fn len(&self) -> usize {
        self.pieces.iter().map(|piece| piece.0.iov_len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn pieces(&self) -> &[Piece] {
        self.pieces
    }

    /// Fills `bytes` from the front, and moves past them.
    pub fn read(&mut self, mut bytes: &mut [u8]) -> Result<(), DriverFault> {
        while !bytes.is_empty() {
            let copied = self.take_front(bytes.len())?.copy_to(bytes);
            bytes = &mut bytes[copied..];
        }
        Ok(())
    }

    /// Puts `bytes` at the front, and moves past them.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), DriverFault> {
        while !bytes.is_empty() {
            let front = self.take_front(bytes.len())?;
            front.copy_from(bytes);
            bytes = &bytes[front.len()..];
        }
        Ok(())
    }

    pub fn skip(&mut self, mut length: usize) -> Result<(), DriverFault> {
        while length > 0 {
            length -= self.take_front(length)?.len();
        }
        Ok(())
    }

    /// Splits off at most `limit` bytes of the first piece.
    pub fn take_front(&mut self, limit: usize) -> Result<VolatileSlice<'a>, DriverFault> {
        let Piece(first) = self.pieces.first_mut().ok_or(DriverFault)?;
        let start = first.iov_base;
        let length = first.iov_len.min(limit);
        first.iov_base = start.wrapping_byte_add(length);
        first.iov_len -= length;
        if first.iov_len == 0 {
            self.pieces.split_off_first_mut();
        }
        // SAFETY: it is part of a piece, for which `new` was given the same promises.
        Ok(unsafe { VolatileSlice::new(start.cast(), length) })
    }

    /// Splits off the last byte.
    pub fn take_last(&mut self) -> Result<VolatileSlice<'a>, DriverFault> {
        let Piece(last) = self.pieces.last_mut().ok_or(DriverFault)?;
        last.iov_len = last.iov_len.checked_sub(1).ok_or(DriverFault)?;
        let byte = last.iov_base.wrapping_byte_add(last.iov_len);
        if last.iov_len == 0 {
            self.pieces.split_off_last_mut();
        }
        // SAFETY: as for `take_front`.
        Ok(unsafe { VolatileSlice::new(byte.cast(), 1) })
    }

    /// Keeps only the first `length` bytes.
    pub fn truncate(&mut self, mut length: usize) {
        let mut kept = 0;
        for Piece(piece) in self.pieces.iter_mut() {
            piece.iov_len = piece.iov_len.min(length);
            length -= piece.iov_len;
            kept += usize::from(piece.iov_len > 0);
        }
        self.pieces = &mut mem::take(&mut self.pieces)[..kept];
    }

    /// One `readv`, or at an offset `preadv`. It does not move past what was read.
    pub fn read_from(&self, file: impl AsFd, offset: Option<i64>) -> Result<usize, Errno> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: the list is `self.pieces`, which are mapped and which nothing refers into.
        self.transfer(|list, count| unsafe {
            match offset {
                Some(offset) => libc::preadv(fd, list, count, offset),
                None => libc::readv(fd, list, count),
            }
        })
    }

    /// One `writev`, or at an offset `pwritev`. It does not move past what was written.
    pub fn write_to(&self, file: impl AsFd, offset: Option<i64>) -> Result<usize, Errno> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: the list is `self.pieces`, which are mapped.
        self.transfer(|list, count| unsafe {
            match offset {
                Some(offset) => libc::pwritev(fd, list, count, offset),
                None => libc::writev(fd, list, count),
            }
        })
    }

    // rustix would want references into memory that the guest can change under them.
    fn transfer(&self, call: impl Fn(*const iovec, i32) -> isize) -> Result<usize, Errno> {
        let count = self.pieces.len().try_into().map_err(|_| Errno::INVAL)?;
        retry_on_intr(|| {
            usize::try_from(call(self.pieces.as_ptr().cast(), count))
                .map_err(|_| Errno::from_raw_os_error(vmm_sys_util::errno::Error::last().errno()))
        })
    }
}
