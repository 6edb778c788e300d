//! A command that a thread of its own follows.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Waker};
use std::thread::{self, JoinHandle};

use super::Output;
use super::connection::Socket;
use super::invocation::Invocation;
use crate::error::{Error, Result};
use crate::runtime::spawn_thread;
use crate::sandbox::{self, Role};
use crate::sys::lock;
use crate::sys::signals;

/// A command that is under way. Await it or [`wait`](Self::wait) for it; dropping it kills the
/// program. It makes progress whether or not it is polled.
///
/// ```no_run
/// # use tallyvm::{Command, Vm};
/// async fn handle(vm: &Vm, request: Vec<u8>) -> tallyvm::Result<Vec<u8>> {
///     Ok(vm.spawn(&Command::new("function").input(request))?.await?.stdout)
/// }
/// ```
#[must_use = "dropping it kills the program"]
pub struct Running {
    socket: Arc<Socket>,
    shared: Arc<Mutex<Shared>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    outcome: Option<Result<Output>>,
    waker: Option<Waker>,
}

impl Running {
    pub(super) fn start(invocation: Invocation) -> Result<Self> {
        let socket = Arc::clone(&invocation.connection.socket);
        let shared = Arc::new(Mutex::new(Shared::default()));
        let threads_socket = Arc::clone(&socket);
        let threads_shared = Arc::clone(&shared);
        let is_sandboxed = invocation.connection.guest.lifecycle.is_sandboxed();
        let follow = move || {
            signals::leave_to_others();
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                if is_sandboxed {
                    collect_confined(invocation)
                } else {
                    invocation.collect()
                }
            }));
            // After a timeout the program must die now, and not when its owner next looks.
            threads_socket.cancel();
            let mut shared = lock(&threads_shared);
            shared.outcome = Some(outcome.unwrap_or_else(|_| Err(no_outcome())));
            let waker = shared.waker.take();
            drop(shared);
            waker.into_iter().for_each(Waker::wake);
        };
        let name = if is_sandboxed { "waker" } else { "command" };
        Ok(Self {
            socket,
            shared,
            thread: Some(spawn_thread(name, follow)?),
        })
    }

    /// Blocks until the command has ended.
    pub fn wait(mut self) -> Result<Output> {
        self.join();
        lock(&self.shared)
            .outcome
            .take()
            .unwrap_or_else(|| Err(no_outcome()))
    }

    /// An executor may poll, and so drop, a future on the very thread that wakes it.
    fn join(&mut self) {
        let is_other = |thread: &JoinHandle<()>| thread.thread().id() != thread::current().id();
        _ = self.thread.take().filter(is_other).map(JoinHandle::join);
    }
}

/// What the guest sends is read on a further thread. This one stays free, since waking a task may
/// run any code of the caller's.
fn collect_confined(invocation: Invocation) -> Result<Output> {
    let thread = spawn_thread("command", move || {
        let mut roles = vec![Role::Command];
        roles.extend(invocation.has_outputs().then_some(Role::Files));
        sandbox::confine_machine_thread(&roles)?;
        invocation.collect()
    })?;
    thread.join().unwrap_or_else(|_| Err(no_outcome()))
}

fn no_outcome() -> Error {
    Error::Guest("the command's thread panicked, or its outcome was already taken".into())
}

impl Future for Running {
    type Output = Result<Output>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut shared = lock(&self.shared);
        shared.waker = Some(context.waker().clone());
        shared.outcome.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.socket.cancel();
        self.join();
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Running").finish_non_exhaustive()
    }
}
