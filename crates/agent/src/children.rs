//! Starts and reaps the guest's other processes. Init inherits orphans, so one thread reaps all.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process::Command;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::ffi::{self, P_ALL, SIGKILL, WEXITED, WNOHANG, WNOWAIT, siginfo_t};

#[derive(Default)]
pub struct Children {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// For each running program's PID, the pipe to which its wait status will be written.
    status_pipes: BTreeMap<c_int, PipeWriter>,
    has_children: bool,
}

/// A started program. It leads a process group of its own.
pub struct Child {
    pid: c_int,
    /// Becomes readable when the program has exited.
    pub status_pipe: PipeReader,
}

impl Children {
    /// The command must lead a process group or a session.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let (status_pipe, writer) = io::pipe()?;
        // The lock keeps the reaper out, because the standard library itself waits for a child that
        // fails to start.
        let mut state = self.lock();
        let pid = command.spawn()?.id().cast_signed();
        state.status_pipes.insert(pid, writer);
        state.has_children = true;
        self.changed.notify_all();
        Ok(Child { pid, status_pipe })
    }

    /// Reaps children for ever, so it needs a thread of its own.
    pub fn reap(&self) {
        loop {
            self.wait_while(|state| !state.has_children);
            // This blocks without reaping, so that the lock is free while it waits.
            ffi::waitid(P_ALL, 0, &mut siginfo_t::default(), WEXITED | WNOWAIT);
            let mut state = self.lock();
            let mut status = 0;
            let pid = ffi::waitpid(-1, &mut status, WNOHANG);
            if pid < 0 {
                state.has_children = false;
                self.changed.notify_all();
            } else if let Some(mut pipe) = state.status_pipes.remove(&pid) {
                _ = pipe.write(&status.to_le_bytes());
            }
        }
    }

    /// Kills every other process, and waits until all have been reaped.
    pub fn kill_all(&self) {
        ffi::kill(-1, SIGKILL);
        self.wait_while(|state| state.has_children);
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) {
        drop(self.changed.wait_while(self.lock(), condition));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Child {
    pub fn signal_group(&self, signal: c_int) {
        ffi::kill(-self.pid, signal);
    }

    pub fn wait_status(&mut self) -> io::Result<[u8; 4]> {
        let mut status = [0; _];
        self.status_pipe.read_exact(&mut status)?;
        Ok(status)
    }
}
