//! The eventfds by which devices wake their threads and interrupt the guest.

use std::os::fd::{AsRawFd, BorrowedFd};

use kvm_ioctls::VmFd;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::error::{Context, Result};

pub fn new() -> Result<EventFd> {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).context("create an eventfd")
}

/// An event that raises `irq` in the guest.
pub fn irqfd(vm: &VmFd, irq: u32) -> Result<EventFd> {
    let event = new()?;
    vm.register_irqfd(&event, irq)
        .context("connect a device's interrupt")?;
    Ok(event)
}

/// `EventFd` does not implement `AsFd`.
pub fn borrow(event: &EventFd) -> BorrowedFd<'_> {
    // SAFETY: the descriptor stays open for as long as `event` is borrowed.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}
