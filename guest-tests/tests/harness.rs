//! The harness itself: a test passes only if its closure ran and passed on the host it asked for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use tallyvm_guest_tests::{Host, Image, in_lab, on_host, until_host_panics};

const MANIFEST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");

fn panic_message(test: impl FnOnce()) -> String {
    *catch_unwind(AssertUnwindSafe(test))
        .unwrap_err()
        .downcast()
        .unwrap()
}

#[test]
fn closure_has_what_it_asked_for_and_returns_a_value() {
    let host = Host::mediated()
        .lab_only()
        .cpus(1)
        .file(MANIFEST)
        .image(Image::BzImage);
    let manifest = on_host(host, || {
        assert!(in_lab());
        // The checkout may have the working directory's path.
        let mut entries = fs::read_dir(env::current_dir().unwrap()).unwrap();
        assert!(entries.all(|entry| Path::new(MANIFEST).starts_with(entry.unwrap().path())));
        assert_eq!(
            &fs::read(Image::BzImage.path()).unwrap()[0x202..0x206],
            b"HdrS"
        );
        assert!(
            fs::read(env::var("TALLYVM_KERNEL").unwrap())
                .unwrap()
                .starts_with(b"\x7fELF")
        );
        assert!(
            Command::new("perf")
                .arg("--version")
                .status()
                .unwrap()
                .success()
        );
        fs::read_to_string(MANIFEST).unwrap()
    });
    let length = on_host(Host::amd(), || {
        assert!(
            fs::read_to_string("/proc/cpuinfo")
                .unwrap()
                .contains("AuthenticAMD")
        );
        manifest.len()
    });
    assert_eq!(manifest, fs::read_to_string(MANIFEST).unwrap());
    assert_eq!(length, manifest.len());
}

#[test]
fn only_the_right_kind_of_host_is_fit() {
    let fit = || {
        [Host::emulated(), Host::mediated(), Host::patched()]
            .map(|host| host.cpus(1).is_this_machine())
    };
    on_host(Host::emulated().lab_only().cpus(1), || {
        assert_eq!(fit(), [true, false, false]);
        assert!(!Host::emulated().cpus(2).is_this_machine());
        assert!(!Host::emulated().cpus(1).lab_only().is_this_machine());
        assert!(!Host::emulated().cpus(1).skid(1).is_this_machine());
    });
    on_host(Host::mediated().lab_only().cpus(1), || {
        assert_eq!(fit(), [false, true, false])
    });
    on_host(Host::patched().lab_only(), || {
        assert_eq!(fit(), [false, false, true]);
        fs::write("/sys/module/kvm/parameters/allow_nmi_passthrough", "N").unwrap();
        assert_eq!(fit(), [false; 3]);
    });
    on_host(Host::amd(), || assert_eq!(fit(), [false; 3]));
}

#[test]
fn failing_closure_fails_the_test() {
    let message = panic_message(|| on_host(Host::amd(), || panic!("on purpose")));
    assert!(message.contains("exited with 101"), "{message}");
}

#[test]
fn closure_that_never_ran_fails_the_test() {
    if !in_lab() {
        let message = panic_message(|| on_host(Host::amd(), || ()));
        assert!(message.contains("report.json"), "{message}");
    }
}

#[test]
fn host_that_was_to_panic_and_did_not_fails_the_test() {
    let message = panic_message(|| drop(until_host_panics(Host::amd(), "any reason", || ())));
    assert!(message.contains("did not panic"), "{message}");
}
