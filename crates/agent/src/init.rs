//! Process 1 of the guest.

use std::convert::Infallible;
use std::fs::File;
use std::{io, process, thread};

use crate::protocol::CONSOLE_PREFIX;
use crate::request::{self, Guest};
use crate::setup::Setup;
use crate::sys::{self, because};
use crate::{etc, mounts, network, protocol, vsock};

/// Serves the host. If it cannot, it says why and powers the machine off.
///
/// # Panics
///
/// In any process but init.
pub fn main() {
    assert_eq!(process::id(), 1, "the agent runs only as a guest's init");
    let Err(error) = serve();
    eprintln!("{CONSOLE_PREFIX}{error}");
    sys::power_off();
}

fn serve() -> io::Result<Infallible> {
    mounts::mount_standard()?;
    etc::add_defaults();
    sys::raise_limit_on_open_files();
    // A kernel without CONFIG_INET can still run programs.
    _ = network::bring_up("lo", &[]);
    let guest = &*Box::leak(Box::new(Guest::new(Setup::obey()?)));
    // By now the root may be a disk.
    etc::add_localhost();

    let unreachable = because(
        "cannot reach the host over vsock, for which the kernel needs CONFIG_ACPI, \
         CONFIG_VIRTIO_MMIO and CONFIG_VIRTIO_VSOCKETS, built in or among the modules that it is given",
    );
    let listener = vsock::listen(protocol::PORT).map_err(&unreachable)?;
    thread::Builder::new().spawn(|| guest.children.reap())?;
    vsock::knock(protocol::PORT).map_err(&unreachable)?;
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
        Err((_, error)) => eprintln!("{CONSOLE_PREFIX}{error}"),
    }
}
