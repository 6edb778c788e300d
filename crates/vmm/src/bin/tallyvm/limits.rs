//! Ends with a message, not a signal, at the limits of `ulimit`.

use std::alloc::{GlobalAlloc, Layout, System};

use crate::exit_code::FAILED;
use crate::terminal;

/// Makes a write past the limit on a file's size fail like any other, instead of killing the
/// process. A log that reaches the jailer's limit then loses lines, not the VM.
pub fn survive_file_size_limit() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// The system's allocator. When that fails, Rust would abort and dump the guest's memory as a core.
pub struct Allocator;

fn or_exit(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        terminal::restore();
        let message = b"tallyvm: out of memory; free some, or raise the limit on it (ulimit -v)\n";
        _ = rustix::io::write(std::io::stderr(), message);
        // SAFETY: no pointer is passed.
        unsafe { libc::_exit(FAILED.into()) };
    }
    block
}

// SAFETY: each call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
