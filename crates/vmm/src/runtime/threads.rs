//! Starts a machine's threads, and waits for them.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::Pid;

use super::lifecycle::Lifecycle;
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::sandbox::{self, Role};
use crate::sys::signals;

const START: &str = "start a thread";
const STACK: usize = 2 << 20;
/// For a thread's signal stack and first allocations, and for telling of a later failure.
const HEADROOM: usize = 2 << 20;

/// A machine's threads. Dropping them ends the machine and waits for them.
pub struct Threads {
    pub lifecycle: Arc<Lifecycle>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    pub fn new(is_sandboxed: bool) -> Result<Self> {
        Ok(Self {
            lifecycle: Lifecycle::with_sandbox(is_sandboxed)?,
            handles: Vec::new(),
        })
    }

    /// Starts a thread whose failure or panic ends the machine.
    pub fn spawn(
        &mut self,
        name: String,
        role: Role,
        work: impl FnOnce(&Lifecycle) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.spawn_prepared(name, role, || Ok(work)).map(drop)
    }

    /// The new thread gets its work from `prepare`, which runs outside the sandbox. Returns the
    /// thread's ID once it is inside.
    pub fn spawn_prepared<W: FnOnce(&Lifecycle) -> Result<()>>(
        &mut self,
        name: String,
        role: Role,
        prepare: impl FnOnce() -> Result<W> + Send + 'static,
    ) -> Result<Pid> {
        let lifecycle = Arc::clone(&self.lifecycle);
        let (report, started) = mpsc::sync_channel(1);
        let set_up = move |lifecycle: &Lifecycle| {
            // A handler of the caller's would run under a filter that was not made for it. And a
            // signal that another thread has deferred must not end the process through this one.
            signals::leave_to_others();
            let work = prepare()?;
            if lifecycle.is_sandboxed() {
                sandbox::confine_machine_thread(&[role])?;
            }
            Ok(work)
        };
        let body = move |lifecycle: &Lifecycle| match set_up(lifecycle) {
            Ok(work) => {
                _ = report.send(Ok(rustix::thread::gettid()));
                work(lifecycle)
            }
            Err(error) => {
                _ = report.send(Err(error));
                Ok(())
            }
        };
        let handle = spawn_thread(&name.clone(), move || {
            let result = panic::catch_unwind(AssertUnwindSafe(|| body(&lifecycle)))
                .unwrap_or_else(|_| Err(Error::Guest(format!("the {name} thread panicked"))));
            if let Err(error) = result {
                lifecycle.end(Err(error));
            }
        })?;
        self.handles.push(handle);
        started.recv().map_err(io::Error::other).context(START)?
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.lifecycle.end(Ok(Exit::Stopped));
        for handle in self.handles.drain(..) {
            _ = handle.join();
        }
    }
}

/// Starts a thread, or fails. Rust's runtime would abort the process if there were address space
/// for the thread's stack, and none for what it then maps itself.
pub fn spawn_thread<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let size = STACK + HEADROOM;
    // SAFETY: the kernel chooses the address, and nothing uses the mapping before it is removed.
    unsafe {
        mm::mmap_anonymous(ptr::null_mut(), size, ProtFlags::empty(), MapFlags::PRIVATE)
            .and_then(|trial| mm::munmap(trial, size))
            .context(START)?;
    }
    let builder = thread::Builder::new().name(name.into()).stack_size(STACK);
    builder.spawn(body).context(START)
}
