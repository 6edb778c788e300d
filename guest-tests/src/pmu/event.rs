//! Hardware events through `perf_event_open`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

pub use perf_event_open_sys::bindings::{
    PERF_COUNT_HW_BRANCH_INSTRUCTIONS as BRANCHES, PERF_COUNT_HW_CPU_CYCLES as CYCLES,
    PERF_COUNT_HW_INSTRUCTIONS as INSTRUCTIONS,
};
use perf_event_open_sys::bindings::{PERF_TYPE_HARDWARE, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

/// What an event watches.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// One thread, wherever it runs. Thread 0 is the caller.
    Thread(libc::pid_t),
    /// Everything on one CPU.
    Cpu(usize),
}

/// An open event. It starts disabled.
#[derive(Debug)]
pub struct Event(File);

/// The attributes for counting `event` outside of guests, in user and kernel mode.
pub fn attributes(event: u32) -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: PERF_TYPE_HARDWARE,
        size: size_of::<perf_event_attr>().try_into().unwrap(),
        config: event.into(),
        ..Default::default()
    };
    attributes.set_disabled(1);
    attributes.set_exclude_guest(1);
    attributes
}

impl Event {
    /// Opens an event.
    pub fn open(mut attributes: perf_event_attr, target: Target) -> io::Result<Self> {
        let (thread, cpu) = match target {
            Target::Thread(thread) => (thread, -1),
            Target::Cpu(cpu) => (-1, cpu.try_into().unwrap()),
        };
        // SAFETY: `attributes` is a whole structure that outlives the call.
        let descriptor = unsafe { perf_event_open(&mut attributes, thread, cpu, -1, 0) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(descriptor) }))
    }

    /// Opens the calling thread's user-mode branches, with a PMI every `period` of them, or
    /// never if that is 0.
    pub fn user_branches(period: u64) -> Self {
        Self::in_user_mode(BRANCHES, period)
    }

    /// The same for any of perf's hardware events.
    pub fn in_user_mode(event: u32, period: u64) -> Self {
        let mut attributes = attributes(event);
        attributes.set_exclude_kernel(1);
        attributes.__bindgen_anon_1.sample_period = period;
        Self::open(attributes, Target::Thread(0)).expect("cannot open the counter")
    }

    /// Returns what the event counts while `work` runs.
    // One copy for all callers, so that its own branches are the same in every count.
    #[inline(never)]
    pub fn count(&self, work: &mut dyn FnMut()) -> u64 {
        let before = self.read();
        // SAFETY: the descriptor is a perf event, and these requests take no pointer.
        let enabled = unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) };
        work();
        // SAFETY: as above.
        let disabled = unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) };
        assert_eq!((enabled, disabled), (0, 0));
        self.read() - before
    }

    /// Runs `work` while the event counts, and returns its value.
    pub fn during<T>(&self, mut work: impl FnMut() -> T) -> T {
        let mut value = None;
        self.count(&mut || value = Some(work()));
        value.expect("the work has run")
    }

    /// The descriptor, for `mmap`.
    pub fn file(&self) -> &File {
        &self.0
    }

    /// What it has counted so far.
    pub fn read(&self) -> u64 {
        let mut bytes = [0; 8];
        (&self.0).read_exact(&mut bytes).unwrap();
        u64::from_ne_bytes(bytes)
    }
}
