//! Counts the user-mode branches of a known loop, over and over until standard input ends, and
//! prints each count.

use std::io;

use tallyvm_guest_tests::pmu::event::Event;
use tallyvm_guest_tests::pmu::workload::{LONG_LOOP_BRANCHES, known_loop};

fn input_has_ended() -> bool {
    let mut input = libc::pollfd {
        fd: libc::STDIN_FILENO,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: `input` is the one entry that the call is told of.
    let is_ready = unsafe { libc::poll(&mut input, 1, 0) } > 0;
    is_ready && io::stdin().lines().next().is_none()
}

fn main() {
    let event = Event::user_branches(0);
    loop {
        println!("{}", event.count(&mut || known_loop(LONG_LOOP_BRANCHES)));
        if input_has_ended() {
            break;
        }
    }
}
