//! These stop the device inside its real system calls.

use libc::{SYS_fdatasync, SYS_pwritev, c_long};

use super::*;
use crate::runtime::Lifecycle;
use crate::sys::intercept::{Answer, intercept};
use crate::{Exit, Result};

/// Serves one request, failing the call `fails.0` with the error `fails.1`. Checks at each call
/// that the guest has heard nothing, and can still use its interrupt registers.
/// Returns the calls in their order, and the status.
fn observe(rig: &mut Rig, sent: &[u8], fails: (c_long, i32)) -> (Vec<c_long>, u32) {
    let status = rig.offer(sent, 0, &mut Script(&[]));
    let driver = &rig.driver;
    let seen = || (driver.used_index(0), driver.bytes(status, 1));
    let before = seen();
    let mut calls = Vec::new();
    let serve = || _ = driver.settle();
    intercept(&[SYS_pwritev, SYS_fdatasync], serve, |call| {
        calls.push(call.nr.into());
        assert_eq!((seen(), driver.interrupts()), (before.clone(), 0));
        assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), SECTORS as u32);
        if calls.last() == Some(&fails.0) {
            Answer::Fail(fails.1)
        } else {
            Answer::Continue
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
    assert!(replace_disk(&rig.driver.core, disk, Duration::ZERO));
    assert_eq!(rig.plainly(&flush, 0).0, OK);
}

/// Ends the device's thread. Returns how many syncs that took, and what its owner learns.
fn end(rig: &Rig, answer: fn() -> Answer) -> (usize, Result<()>) {
    let lifecycle = Lifecycle::new().unwrap();
    lifecycle.end(Ok(Exit::Stopped));
    let core = &rig.driver.core;
    let shared = core.inspect(Block::shared);
    core.wake();
    let mut syncs = 0;
    let serve = || core.serve(&lifecycle).unwrap();
    intercept(&[SYS_fdatasync], serve, |_| {
        syncs += 1;
        assert!(shared.wait_until_closed(Duration::ZERO).is_none());
        answer()
    });
    (syncs, shared.wait_until_closed(Duration::ZERO).unwrap())
}

#[test]
fn unflushed_writes_to_a_writeback_drive_are_synced_when_the_machine_ends() {
    let flush = header(VIRTIO_BLK_T_FLUSH, 0);
    for (cache, requests, expected) in [
        (Cache::Writeback, vec![write(0, 9)], 1),
        (Cache::Writeback, vec![flush.clone(), write(0, 9)], 1),
        (Cache::Writeback, vec![write(0, 9), flush], 0),
        (Cache::Unsafe, vec![write(0, 9)], 0),
    ] {
        let mut rig = Rig::new(FLUSH * u64::from(cache == Cache::Writeback), |drive| {
            drive.cache = cache;
        });
        for request in &requests {
            assert_eq!(rig.plainly(request, 0).0, OK);
        }
        let (syncs, outcome) = end(&rig, || Answer::Continue);
        assert_eq!(syncs, expected, "{cache:?}, {} requests", requests.len());
        outcome.unwrap();
    }
}

#[test]
fn a_last_sync_is_tried_even_after_a_failed_flush_and_its_failure_is_told() {
    let mut rig = Rig::new(FLUSH, |_| ());
    observe(&mut rig, &write(0, 9), NOTHING);
    let flush = header(VIRTIO_BLK_T_FLUSH, 0);
    observe(&mut rig, &flush, (SYS_fdatasync, libc::EIO));
    let (syncs, outcome) = end(&rig, || Answer::Fail(libc::ENOSPC));
    assert_eq!(syncs, 1);
    let message = outcome.unwrap_err().to_string();
    assert!(message.starts_with("cannot sync the disk /"), "{message}");
    assert!(message.contains("No space left"), "{message}");
}

#[test]
fn a_file_that_is_replaced_is_synced_while_the_drive_goes_on() {
    let mut rig = Rig::new(FLUSH, |_| ());
    rig.plainly(&write(0, 9), 0);
    let (_file, drive) = image(100);
    let disk = Disk::open(&drive.path, false).unwrap();
    let core = &rig.driver.core;
    let mut sizes = Vec::new();
    let replace = || assert!(replace_disk(core, disk, Duration::ZERO));
    intercept(&[SYS_fdatasync], replace, |_| {
        sizes.push(core.update_within(Duration::ZERO, |block| block.server.disk.sectors));
        Answer::Fail(libc::EIO)
    });
    assert_eq!(sizes, [Some(100)]);
    end(&rig, || Answer::Continue).1.unwrap_err();
}

#[test]
fn a_stalled_disk_holds_up_neither_statistics_nor_limits_and_refuses_a_new_file() {
    let mut rig = Rig::new(FLUSH, |_| ());
    rig.plainly(&write(0, 9), 0);
    rig.offer(&write(1, 9), 0, &mut Script(&[]));
    let driver = &rig.driver;
    let shared = driver.core.inspect(Block::shared);
    let (_file, other) = image(100);
    let serve = || _ = driver.settle();
    intercept(&[SYS_pwritev], serve, |_| {
        assert_eq!(shared.statistics().writes, 1);
        shared.update_limit(RateLimit::default());
        let disk = Disk::open(&other.path, false).unwrap();
        let patience = Duration::from_millis(5);
        assert!(!replace_disk(&driver.core, disk, patience));
        Answer::Continue
    });
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), SECTORS as u32);
    assert_eq!(rig.statistics().writes, 2);
}
