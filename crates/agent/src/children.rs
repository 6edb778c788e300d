//! The guest's other processes. Init inherits orphans, so one thread reaps them all.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::sys::SIGKILL;

const P_ALL: c_int = 0;
const WNOHANG: c_int = 1;
const WEXITED: c_int = 4;
const WNOWAIT: c_int = 0x100_0000;

// SAFETY: these are the C library's signatures, and a `siginfo_t` has 128 bytes.
unsafe extern "C" {
    safe fn waitid(kind: c_int, id: u32, information: &mut [u64; 16], options: c_int) -> c_int;
    safe fn waitpid(pid: c_int, status: &mut c_int, options: c_int) -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
}

#[derive(Default)]
pub struct Children {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Where each program's wait status goes.
    awaited: BTreeMap<c_int, PipeWriter>,
    has_any: bool,
}

/// A program, which leads a process group.
pub struct Child {
    pid: c_int,
    /// Readable once it has ended.
    pub ending: PipeReader,
}

impl Children {
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let (ending, report) = io::pipe()?;
        // Held throughout, because the standard library itself reaps a child that fails to start.
        let mut state = self.lock();
        let pid = command.process_group(0).spawn()?.id().cast_signed();
        state.awaited.insert(pid, report);
        state.has_any = true;
        self.changed.notify_all();
        Ok(Child { pid, ending })
    }

    /// The body of the reaping thread.
    pub fn reap(&self) {
        loop {
            drop(self.changed.wait_while(self.lock(), |state| !state.has_any));
            waitid(P_ALL, 0, &mut [0; _], WEXITED | WNOWAIT);
            let (mut state, mut status) = (self.lock(), 0);
            match waitpid(-1, &mut status, WNOHANG) {
                ..0 => {
                    state.has_any = false;
                    self.changed.notify_all();
                }
                pid => {
                    let report = state.awaited.remove(&pid);
                    _ = report.map(|mut report| report.write(&status.to_le_bytes()));
                }
            }
        }
    }

    /// Returns once no other process is left.
    pub fn kill_all(&self) {
        kill(-1, SIGKILL);
        drop(self.changed.wait_while(self.lock(), |state| state.has_any));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Child {
    pub fn signal_group(&self, signal: c_int) {
        kill(-self.pid, signal);
    }

    pub fn wait_status(&mut self) -> io::Result<[u8; 4]> {
        let mut status = [0; _];
        self.ending.read_exact(&mut status).and(Ok(status))
    }
}
