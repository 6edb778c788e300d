//! For tests: stops a thread inside its real system calls, by a seccomp filter that reports them.

#![allow(clippy::cast_possible_truncation)]

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::{io, mem, thread};

use libc::{c_long, seccomp_data};
use rustix::event::{PollFd, PollFlags, poll};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

/// What becomes of a call.
pub enum Answer {
    Continue,
    Return(i64),
    Fail(i32),
}

/// Runs `work` on a thread that, at each of `calls`, waits for `answer` to run on this one.
pub fn intercept(
    calls: &[c_long],
    work: impl FnOnce() + Send,
    mut answer: impl FnMut(&seccomp_data) -> Answer,
) {
    thread::scope(|scope| {
        let (report, listener) = mpsc::channel();
        scope.spawn(move || {
            report.send(listen(calls)).unwrap();
            work();
        });
        let listener = listener.recv().unwrap();
        // It hangs up when the thread has ended.
        let mut ready = [PollFd::new(&listener, PollFlags::IN)];
        while poll(&mut ready, None).is_ok() && ready[0].revents() == PollFlags::IN {
            // SAFETY: it has only integers.
            let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: the request fills a `struct seccomp_notif`.
            unsafe { ioctl_with_mut_ref(&listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) };
            let mut reply = libc::seccomp_notif_resp {
                id: call.id,
                val: 0,
                error: 0,
                flags: 0,
            };
            match answer(&call.data) {
                Answer::Continue => reply.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
                Answer::Return(value) => reply.val = value,
                Answer::Fail(errno) => reply.error = -errno,
            }
            // SAFETY: the request reads a `struct seccomp_notif_resp`.
            unsafe { ioctl_with_mut_ref(&listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) };
        }
    });
}

/// Makes the calling thread's `calls` wait for whoever holds the result.
fn listen(calls: &[c_long]) -> OwnedFd {
    let statement = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = vec![statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(statement(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        filter.push(statement(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF));
    }
    filter.push(statement(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: `program` describes `filter`, and the call copies both.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert!(listener >= 0, "{}", io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(listener as i32) }
}
