//! Process 1 of the guest.

use std::convert::Infallible;
use std::fs::{self, File};
use std::{io, process, thread};

use crate::request::{self, Guest};
use crate::setup::Setup;
use crate::sys::{self, because};
use crate::{protocol, vsock};

/// Serves the host. If it cannot, it says why and powers the machine off.
///
/// # Panics
///
/// In any process but init.
pub fn main() {
    assert_eq!(process::id(), 1, "the agent runs only as a guest's init");
    let Err(error) = serve();
    eprintln!("tallyvm-agent: {error}");
    sys::power_off();
}

fn serve() -> io::Result<Infallible> {
    for (kind, target) in [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev")] {
        sys::mount(kind, target, kind, 0).map_err(because(&format!("cannot mount {kind:?}")))?;
    }
    fs::create_dir_all("/dev/shm")?;
    let guest = &*Box::leak(Box::new(Guest::new(Setup::obey()?)));

    let listener = vsock::listen(protocol::PORT).map_err(because("cannot listen on vsock"))?;
    thread::Builder::new().spawn(|| guest.children.reap())?;
    vsock::knock(protocol::PORT).map_err(because("cannot reach the host over vsock"))?;
    loop {
        // A call that fails is the caller's loss alone.
        if let Ok(host) = vsock::accept_from_host(&listener) {
            _ = thread::Builder::new().spawn(move || answer(guest, &host));
        }
    }
}

fn answer(guest: &Guest, host: &File) {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    match request::answer(guest, host).map_err(|error| (error.kind(), error)) {
        Ok(()) | Err((BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof, _)) => {}
        Err((_, error)) => eprintln!("tallyvm-agent: {error}"),
    }
}
