//! A real timer of the host's that interrupts a guest at an instant that the guest can predict.

use std::arch::x86_64::_rdtsc;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;
use vmm_sys_util::timerfd::TimerFd;

use super::preempt_the_guest;
use crate::guest::call_vmm;

pub struct Timer(TimerFd);

impl Timer {
    pub fn new() -> Self {
        Self(TimerFd::new().unwrap())
    }

    fn handle(&self) -> TimerFd {
        // SAFETY: the new descriptor is a timer's, and has no other owner.
        unsafe { TimerFd::from_raw_fd(libc::dup(self.0.as_raw_fd())) }
    }

    /// A VMM that sets the timer at each call, for when the guest has been back for over `skid`
    /// instructions. The way back is shorter than the quickest round trip, whatever the kernel.
    pub fn vmm(&self, skid: u32) -> impl FnMut(&VcpuFd) + Send + use<> {
        let mut timer = self.handle();
        let spare = Duration::from_nanos(100 + u64::from(skid) / 3);
        let mut last_call = Instant::now();
        let mut round_trip = Duration::MAX;
        move |_| {
            let now = Instant::now();
            round_trip = round_trip.min(now - last_call);
            last_call = now;
            timer.reset(round_trip + spare, None).unwrap();
        }
    }

    /// Runs `work` while each expiry wakes a thread that preempts the guest.
    pub fn preempting<T>(&self, work: impl FnOnce() -> T) -> T {
        let done = AtomicBool::new(false);
        let mut timer = self.handle();
        thread::scope(|scope| {
            scope.spawn(|| {
                preempt_the_guest(|| {
                    while !done.load(SeqCst) {
                        timer.wait().unwrap();
                    }
                });
            });
            let value = work();
            done.store(true, SeqCst);
            self.handle().reset(Duration::from_nanos(1), None).unwrap();
            value
        })
    }
}

/// In the guest, before anything else.
pub fn show_the_round_trip() {
    for _ in 0..8 {
        call_vmm();
    }
}

/// In the guest: the instructions from a call of the VMM to the timer's interrupt, which shows as a
/// gap in the time-stamp counter. That ticks once an instruction.
pub fn measure() -> u64 {
    const GAP: u64 = 600;
    const LATEST: u64 = 50_000;
    // SAFETY: RDTSC has no preconditions.
    let now = || unsafe { _rdtsc() };
    call_vmm();
    let start = now();
    let mut last = start;
    while last - start < LATEST {
        match now() {
            time if time - last > GAP => break,
            time => last = time,
        }
    }
    last - start
}
