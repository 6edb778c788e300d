//! Process 1 of the guest.

use std::convert::Infallible;
use std::fs::File;
use std::{io, process, thread};

use tallyvm_protocol::{CONSOLE_PREFIX, PORT};

use crate::guest::Guest;
use crate::setup::Setup;
use crate::sys::{self, context};
use crate::{etc, mounts, network, request, vsock};

/// Sets the guest up and serves the host's requests. If that fails, it prints the reason on the
/// console and powers the machine off.
///
/// # Panics
///
/// Panics unless it runs as process 1.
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
    let setup = Setup::apply()?;
    let guest: &Guest = Box::leak(Box::new(Guest::new(setup)));
    // This comes after the setup, which may have switched the root to a disk.
    etc::add_localhost();

    let vsock_context = context(
        "cannot reach the host over vsock, for which the kernel needs CONFIG_ACPI, \
         CONFIG_VIRTIO_MMIO and CONFIG_VIRTIO_VSOCKETS, built in or among the modules that it is given",
    );
    let listener = vsock::listen(PORT).map_err(&vsock_context)?;
    thread::Builder::new().spawn(|| guest.children.reap())?;
    vsock::notify_host(PORT).map_err(&vsock_context)?;
    loop {
        // A connection that fails must not stop the agent from serving others.
        if let Ok(host) = vsock::accept_from_host(&listener) {
            _ = thread::Builder::new().spawn(move || serve_connection(guest, &host));
        }
    }
}

fn serve_connection(guest: &Guest, host: &File) {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    let Err(error) = request::handle(guest, host) else {
        return;
    };
    // Hanging up is how the host cancels a request, so it is not worth a message.
    let has_hung_up = matches!(
        error.kind(),
        BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof
    );
    if !has_hung_up {
        eprintln!("{CONSOLE_PREFIX}{error}");
    }
}
