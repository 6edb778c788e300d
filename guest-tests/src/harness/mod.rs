//! Runs part of a test on the host that it needs, by running the test again there.

mod host;
mod image;
mod launch;
mod rerun;

use std::cell::RefCell;
use std::{fs, process, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use host::Host;
pub use image::Image;
use rerun::{REPORT, Rerun};

thread_local! {
    /// The values of this test's calls of [`on_host`] so far.
    static VALUES: RefCell<Vec<Value>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` as root on such a host as `host` describes, and returns its value.
///
/// That is this machine if it is fit, and otherwise a fresh boot of the lab. Either way `body` runs in
/// a new process, in an empty directory, with `tallyvm`, `perf`, `virtiofsd` and this package's programs
/// on `PATH`, and `TALLYVM_KERNEL` set unless the guest is Debian's. That process runs the test from its
/// start, so what comes before this call happens twice; earlier calls just return their values again.
///
/// # Panics
///
/// If `body` panics or is never reached, if the host's kernel complains, or at the deadline.
#[track_caller]
pub fn on_host<T: Serialize + DeserializeOwned>(host: Host, body: impl FnOnce() -> T) -> T {
    let earlier = VALUES.with_borrow(Vec::clone);
    let value = match Rerun::received() {
        Some((rerun, path)) => match rerun.earlier.get(earlier.len()) {
            Some(value) => value.clone(),
            None => report(&body(), &path.with_file_name(REPORT)),
        },
        None => {
            let test = thread::current();
            let test = test
                .name()
                .expect("on_host is called on the test's own thread");
            let is_fit = host.is_this_machine();
            match launch::run_again(test, host, is_fit, earlier) {
                Ok(value) => value,
                Err(error) => panic!("{error:#}"),
            }
        }
    };
    VALUES.with_borrow_mut(|values| values.push(value.clone()));
    serde_json::from_value(value).expect("the closure's value survives JSON")
}

/// Runs `body` as [`on_host`] does, in the lab, where it must make the kernel panic with `reason`.
/// Returns the kernel's log.
///
/// # Panics
///
/// If `body` ends, if the kernel complains of anything else, or at the deadline.
#[track_caller]
pub fn until_host_panics(host: Host, reason: &str, body: impl FnOnce()) -> String {
    let mut host = host.expect_warning(reason);
    host.panics = true;
    on_host(host, || {
        body();
        String::new()
    })
}

#[expect(clippy::exit, reason = "the rest of the test is for its first run")]
fn report(value: &impl Serialize, path: &std::path::Path) -> ! {
    let json = serde_json::to_vec(value).expect("the closure's value fits JSON");
    fs::write(path, json).expect("the report can be written");
    process::exit(0)
}

/// Whether this code runs on a simulated host, within [`on_host`].
pub fn in_lab() -> bool {
    Rerun::received().is_some_and(|(rerun, _)| rerun.in_lab)
}
