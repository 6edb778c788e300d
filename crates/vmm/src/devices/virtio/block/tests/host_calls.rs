//! These stop the device inside its real system calls, by a seccomp filter that reports to them.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::{io, mem, thread};

use libc::{SYS_fdatasync, SYS_pwritev, c_long};
use rustix::event::{PollFd, PollFlags, poll};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

use super::*;

/// Makes the calling thread's writes and syncs wait for whoever holds the result.
fn intercept() -> OwnedFd {
    let statement = |code: u32, jt, k| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let mut filter = [
        statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        statement(libc::BPF_JMP | libc::BPF_JEQ, 2, SYS_pwritev as u32),
        statement(libc::BPF_JMP | libc::BPF_JEQ, 1, SYS_fdatasync as u32),
        statement(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        statement(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: `program` describes `filter`, and the call copies both.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert!(listener >= 0, "{}", io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(listener as i32) }
}

/// Serves one request, failing the call `fails.0` with the error `fails.1`. Checks at each call
/// that the guest has heard nothing, and can still use its interrupt registers.
/// Returns the calls in their order, and the status.
fn observe(rig: &mut Rig, sent: &[u8], fails: (c_long, i32)) -> (Vec<c_long>, u32) {
    let status = rig.offer(sent, 0, &mut Script(&[]));
    let driver = &rig.driver;
    let seen = || (driver.used_index(0), driver.bytes(status, 1));
    let (before, mut calls) = (seen(), Vec::new());
    thread::scope(|scope| {
        let (report, listener) = mpsc::channel();
        scope.spawn(move || {
            report.send(intercept()).unwrap();
            driver.settle();
        });
        let listener = listener.recv().unwrap();
        // It hangs up when the thread has ended.
        let mut ready = [PollFd::new(&listener, PollFlags::IN)];
        while poll(&mut ready, None).is_ok() && ready[0].revents() == PollFlags::IN {
            // SAFETY: it has only integers.
            let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: the request fills a `struct seccomp_notif`.
            unsafe { ioctl_with_mut_ref(&listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) };
            calls.push(call.data.nr.into());
            assert_eq!((seen(), driver.interrupts()), (before.clone(), 0));
            assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), SECTORS as u32);

            let must_fail = calls.last() == Some(&fails.0);
            let mut reply = libc::seccomp_notif_resp {
                id: call.id,
                val: 0,
                error: if must_fail { -fails.1 } else { 0 },
                flags: u32::from(!must_fail) * libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            };
            // SAFETY: the request reads a `struct seccomp_notif_resp`.
            unsafe { ioctl_with_mut_ref(&listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) };
        }
    });
    assert_eq!(rig.driver.used(0).len(), 1);
    assert_eq!(rig.driver.interrupts(), VIRTIO_MMIO_INT_VRING);
    (calls, rig.driver.bytes(status, 1)[0].into())
}

const NOTHING: (c_long, i32) = (-1, 0);

#[test]
fn a_flush_completes_only_after_the_hosts_fdatasync() {
    let mut rig = Rig::new(FLUSH, |_| ());
    assert_eq!(
        observe(&mut rig, &write(0, 9), NOTHING),
        (vec![SYS_pwritev], OK)
    );
    let flush = header(VIRTIO_BLK_T_FLUSH, 0);
    assert_eq!(
        observe(&mut rig, &flush, NOTHING),
        (vec![SYS_fdatasync], OK)
    );
}

#[test]
fn a_driver_that_declines_to_flush_has_each_write_synced() {
    let (calls, status) = observe(&mut Rig::new(0, |_| ()), &write(0, 9), NOTHING);
    assert_eq!((calls, status), (vec![SYS_pwritev, SYS_fdatasync], OK));
    let mut careless = Rig::new(0, |drive| drive.cache = Cache::Unsafe);
    assert_eq!(
        observe(&mut careless, &write(0, 9), NOTHING).0,
        [SYS_pwritev]
    );
}

#[test]
fn a_full_or_failing_host_disk_is_an_io_error() {
    let mut rig = Rig::new(FLUSH, |_| ());
    for errno in [libc::ENOSPC, libc::EIO] {
        let (_, status) = observe(&mut rig, &write(0, 9), (SYS_pwritev, errno));
        assert_eq!(status, IO_ERROR);
        assert_eq!(rig.statistics().last_host_error, Some(errno));
    }
    assert_eq!(rig.statistics().host_errors, 2);
    assert_eq!(rig.plainly(&write(0, 9), 0).0, OK);
}

#[test]
fn once_a_flush_has_failed_none_succeeds_until_the_file_is_opened_again() {
    let mut rig = Rig::new(FLUSH, |_| ());
    let flush = header(VIRTIO_BLK_T_FLUSH, 0);
    let (_, status) = observe(&mut rig, &flush, (SYS_fdatasync, libc::EIO));
    assert_eq!((status, rig.plainly(&flush, 0).0), (IO_ERROR, IO_ERROR));
    let (_file, drive) = image(SECTORS);
    let disk = Disk::open(&drive.path, false).unwrap();
    (rig.driver.transport).update(|block| block.replace_disk(disk));
    assert_eq!(rig.plainly(&flush, 0).0, OK);
}
