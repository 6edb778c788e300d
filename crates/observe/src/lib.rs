//! Recovers a guest's processes, threads and system calls from outside it.
//!
//! A VMM gives an [`Observer`] an [`Event`] for each system call and each sample, with a way to read
//! the guest's [`Memory`]. It can ask for a [`Report`] at any time. Nothing here knows of KVM.
//!
//! A process is an address space, and a thread is a value of the FS base. That holds for any x86-64
//! guest. If the guest turns out to be Linux, the report also has names, I/O and a profile of the
//! kernel.
//!
//! A hostile guest can mislead all of this, so use it to observe and never to enforce. It cannot
//! make the tables outgrow their caps, or make one event take long.
//!
//! The method is from Benjamin Prosnitz's thesis, *Blackbox No More* (2007).

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod callers;
mod event;
mod folded;
mod kallsyms;
mod linux;
mod observer;
mod paging;
mod profile;
mod report;
#[cfg(test)]
mod tests;
mod threads;
mod tracked;

pub use callers::{Caller, Callers};
pub use event::{Activity, Event, Memory, Registers};
pub use kallsyms::{KernelImage, Symbols};
pub use linux::urgent_syscalls;
pub use observer::Observer;
pub use paging::{read_virtual, root_of};
pub use report::{Descriptor, Process, Report, Thread};
