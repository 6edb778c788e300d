//! Pausing a running machine, and watching for its end.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::machine::Vm;
use crate::error::{Error, Result};
use crate::runtime::Saving;

const PAUSE_PATIENCE: Duration = Duration::from_secs(10);

impl Vm {
    /// Stops the vCPUs and the devices, and returns once none of them can change the guest's state.
    /// The guest's clocks run on. Pausing a paused machine does nothing. A machine that is
    /// paused during a snapshot stays so afterwards. The server of a [share](crate::Share) still
    /// answers the requests that it has been sent.
    ///
    /// If a write to the console or a disk holds this up for ten seconds, the machine runs on.
    pub fn pause(&self) -> Result<()> {
        if !self.threads.lifecycle.pause(PAUSE_PATIENCE) {
            return Err(did_not_pause());
        }
        log::debug!("paused the machine");
        self.check_not_ended()
    }

    /// Lets a paused machine run on. Resuming a running machine does nothing. It waits for a pause
    /// or a snapshot that another thread has begun.
    pub fn resume(&self) -> Result<()> {
        self.check_not_ended()?;
        self.threads.lifecycle.resume();
        log::debug!("resumed the machine");
        Ok(())
    }

    /// Whether the machine is paused, being paused, or at rest for a snapshot.
    pub fn is_paused(&self) -> bool {
        self.threads.lifecycle.is_paused()
    }

    /// A descriptor for an event loop, which becomes readable when the machine ends.
    /// [`wait`](Self::wait) then returns at once. Do not read from it.
    pub fn ended(&self) -> BorrowedFd<'_> {
        self.threads.lifecycle.ended_event()
    }

    pub(super) fn begin_saving(&self) -> Result<Saving<'_>> {
        let saving = self.threads.lifecycle.begin_saving(PAUSE_PATIENCE);
        self.check_not_ended()?;
        saving.ok_or_else(did_not_pause)
    }

    pub(super) fn check_not_ended(&self) -> Result<()> {
        match self.wait_timeout(Duration::ZERO)? {
            Some(exit) => Err(Error::Ended {
                exit,
                detail: "and cannot go on; start a new VM".into(),
            }),
            None => Ok(()),
        }
    }
}

fn did_not_pause() -> Error {
    Error::Guest(format!(
        "the guest did not pause within {PAUSE_PATIENCE:?}, and runs on; check that its \
         console's output is being read and that its disks respond"
    ))
}
