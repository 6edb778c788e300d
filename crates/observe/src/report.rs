//! What an observer has found.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// All that has been seen since the observer was made. Each sample stands for `sample_period_ns` of
/// one vCPU's time, so times are estimates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the guest was found to be Linux. If not, system calls go by number.
    pub is_linux: bool,
    /// Whether system calls were traced. If not, only processes that a sample met are listed.
    pub traces_syscalls: bool,
    /// Whether the kernel's table of symbols was found. If not, no function is listed.
    pub has_kernel_names: bool,
    /// For how long the guest has been observed.
    pub elapsed_ns: u64,
    /// The time between two samples of one vCPU.
    pub sample_period_ns: u64,
    /// The samples that found a vCPU halted.
    pub idle_samples: u64,
    /// The samples that belong to no process: those of the kernel's own threads, and of the boot.
    pub other_samples: u64,
    /// Those of them that fell in each function of the kernel.
    pub other_functions: BTreeMap<String, u64>,
    /// How many ended processes have been dropped to make room for new ones.
    pub dropped_processes: u64,
    /// How many system calls and samples were of a process for which there was no room.
    pub dropped_events: u64,
    /// How many switches of address space found the VMM's ring full.
    pub dropped_switches: u64,
    /// The processes in the order in which they were first seen, ended ones included.
    pub processes: Vec<Process>,
}

/// An address space. A Linux process that starts another program therefore counts as two.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// Counts up from 1. It has nothing to do with the guest's own process IDs.
    pub id: u64,
    /// The last part of `path`, or of its first argument if that is `/proc/self/exe`, unless its first
    /// thread has been seen to rename itself.
    pub name: Option<String>,
    /// The path that was given to `execve`, with anything unprintable escaped.
    pub path: Option<String>,
    /// The physical address of its root page table.
    pub root: u64,
    /// Whether it was found to be gone.
    pub has_ended: bool,
    /// Whether some of its threads, kinds of system call or descriptors are missing for lack of room.
    pub is_partial: bool,
    /// The samples that found it in user mode.
    pub user_samples: u64,
    /// The samples that found one of its threads in the kernel.
    pub kernel_samples: u64,
    /// Those of them that fell in each function. `[modules]` stands for all outside the kernel's image.
    pub kernel_functions: BTreeMap<String, u64>,
    /// How often a vCPU has changed to it from another address space since it was first seen, if the
    /// VMM can tell.
    pub switches: Option<u64>,
    /// How many system calls it has made.
    pub syscall_count: u64,
    /// The same by name, or by number where that has none.
    pub syscalls: BTreeMap<String, u64>,
    /// The threads in the order in which they were first seen, ended ones included.
    pub threads: Vec<Thread>,
    /// The file descriptors that it has read or written.
    pub descriptors: Vec<Descriptor>,
}

/// A thread of a [`Process`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thread {
    /// Counts up from 1 within its process.
    pub id: u64,
    /// The address of its thread-local storage. If that is 0, it is known by its stack.
    pub fs_base: u64,
    /// Whether it or its process has ended.
    pub has_ended: bool,
    /// The samples that found it running, in either mode.
    pub samples: u64,
    /// How many system calls it has made.
    pub syscall_count: u64,
    /// The last of them.
    pub last_syscall: Option<String>,
    /// That call's six registers, whether or not it uses them all.
    pub last_arguments: Option<[u64; 6]>,
}

/// The I/O that a process has asked for on one number, whichever files that stood for. A call may
/// move fewer bytes than it asks for, and most reads do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Descriptor {
    /// The descriptor's number.
    pub fd: u32,
    /// How many calls read it.
    pub reads: u64,
    /// How many calls wrote it.
    pub writes: u64,
    /// How many bytes the reads asked for.
    pub requested_read_bytes: u64,
    /// How many bytes the writes asked for.
    pub requested_write_bytes: u64,
    /// How many of the calls had their length in a page that could not be read.
    pub unknown_lengths: u64,
}

impl Report {
    /// Whether anything is missing for lack of room.
    pub fn is_partial(&self) -> bool {
        let has_dropped =
            self.dropped_processes > 0 || self.dropped_events > 0 || self.dropped_switches > 0;
        has_dropped || self.processes.iter().any(|process| process.is_partial)
    }

    /// The processes that have not ended.
    pub fn live_processes(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| !process.has_ended)
    }
}
