//! The code around the target, whose known addresses mark where a trace starts and ends.
//!
//! It enables the event, spins until a sample arrives (the *lead-in*), runs the target, and spins until
//! another one arrives (the *lead-out*). So one sample comes just before the target's first branch, and
//! one just after its last.

use std::arch::asm;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use perf_event_open_sys::bindings as perf;

use crate::trace::Scope;

/// A wait for a sample gives up after this many iterations, because none comes while perf throttles.
const MAX_SPINS: u32 = 10_000;

/// The function or system call to trace.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub scope: Scope,
    /// A function's address, or a system call's number.
    pub entry: i64,
    pub arguments: [usize; 6],
}

/// Addresses in the trampoline.
#[derive(Clone, Debug)]
pub struct Landmarks {
    /// This range ends at the instruction that enters the target.
    pub lead_in: Range<u64>,
    /// This range starts where the target returns to.
    pub lead_out: Range<u64>,
}

/// Holds all that the assembly reads and writes, because the target may overwrite most registers.
#[repr(C)]
#[derive(Default)]
struct Frame {
    event: i64,
    grant: usize,
    head: usize,
    entry: i64,
    arguments: [usize; 6],
    value: usize,
    /// The result of the last ioctl.
    status: i32,
    labels: [u64; 4],
}

macro_rules! wait_for_sample {
    () => {
        "mov rdx, [r12 + {head}]
         mov rax, [rdx]
         mov ecx, {max_spins}
      2: cmp rax, [rdx]
         jne 3f
         dec ecx
         jnz 2b
      3:"
    };
}

macro_rules! trampoline {
    ($frame:expr, $enter:literal) => {
        asm!(
            "mov eax, {ioctl}",
            "mov rdi, [r12 + {event}]",
            "mov esi, {refresh}",
            "mov rdx, [r12 + {grant}]",
            "syscall",
            "test eax, eax",
            "jnz 8f",
            "4:",
            wait_for_sample!(),
            "mov rax, [r12 + {entry}]",
            "mov rdi, [r12 + {arguments}]",
            "mov rsi, [r12 + {arguments} + 8]",
            "mov rdx, [r12 + {arguments} + 16]",
            // Functions take their fourth argument in rcx, and system calls in r10.
            "mov rcx, [r12 + {arguments} + 24]",
            "mov r10, rcx",
            "mov r8, [r12 + {arguments} + 32]",
            "mov r9, [r12 + {arguments} + 40]",
            "5:",
            $enter,
            "6:",
            "mov [r12 + {value}], rax",
            wait_for_sample!(),
            "mov eax, {ioctl}",
            "mov rdi, [r12 + {event}]",
            "mov esi, {disable}",
            "xor edx, edx",
            "syscall",
            "8:",
            "mov [r12 + {status}], eax",
            "lea rax, [rip + 4b]",
            "mov [r12 + {labels}], rax",
            "lea rax, [rip + 5b]",
            "mov [r12 + {labels} + 8], rax",
            "lea rax, [rip + 6b]",
            "mov [r12 + {labels} + 16], rax",
            "lea rax, [rip + 8b]",
            "mov [r12 + {labels} + 24], rax",
            ioctl = const libc::SYS_ioctl,
            refresh = const perf::REFRESH,
            disable = const perf::DISABLE,
            max_spins = const MAX_SPINS,
            event = const offset_of!(Frame, event),
            grant = const offset_of!(Frame, grant),
            head = const offset_of!(Frame, head),
            entry = const offset_of!(Frame, entry),
            arguments = const offset_of!(Frame, arguments),
            value = const offset_of!(Frame, value),
            status = const offset_of!(Frame, status),
            labels = const offset_of!(Frame, labels),
            in("r12") &raw mut $frame,
            clobber_abi("C"),
        )
    };
}

/// Enables `event` for `grant` more samples, runs `target`, and returns its value. `head` changes with
/// each sample.
///
/// # Safety
///
/// The target must be sound to run with its arguments, and return once, without unwinding. A function
/// must follow the C ABI.
// One copy, so that a trace's first and last addresses are the same from any caller.
#[inline(never)]
pub unsafe fn run(
    event: &File,
    grant: usize,
    head: &AtomicU64,
    target: Target,
) -> io::Result<(usize, Landmarks)> {
    let mut frame = Frame {
        event: event.as_raw_fd().into(),
        grant,
        head: head.as_ptr().expose_provenance(),
        entry: target.entry,
        arguments: target.arguments,
        ..Frame::default()
    };
    // SAFETY: Besides the target, for which the caller vouches, the code reads `head`, accesses `frame`
    // through a register that calls preserve, and makes two ioctls that take no pointer.
    unsafe {
        match target.scope {
            Scope::Call => trampoline!(frame, "call rax"),
            Scope::Syscall => trampoline!(frame, "syscall"),
        }
    }
    if frame.status != 0 {
        return Err(io::Error::from_raw_os_error(-frame.status));
    }
    let [start, enter, resume, end] = frame.labels;
    let landmarks = Landmarks {
        lead_in: start..enter,
        lead_out: resume..end,
    };
    Ok((frame.value, landmarks))
}
