//! Without its default features the crate serves a guest that has no standard library.

use std::fs;
use std::process::{Command, Output};

/// Its panic handler clashes with the standard library's, if anything brings that in.
const GUEST: &str = "
    #![no_std]

    #[unsafe(no_mangle)]
    extern \"C\" fn has_passthrough() -> bool {
        tallyvm_nmi::Guard::start().is_ok()
    }

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        loop {}
    }";

fn build_guest(default_features: bool) -> Output {
    let path = env!("CARGO_MANIFEST_DIR");
    let manifest = format!(
        "package = {{ name = 'guest', edition = '2024' }}
        lib = {{ path = 'guest.rs', crate-type = ['staticlib'] }}
        dependencies.tallyvm-nmi = {{ path = {path:?}, default-features = {default_features} }}
        profile.dev.panic = 'abort'
        workspace = {{}}"
    );
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("Cargo.toml"), manifest).unwrap();
    fs::write(directory.path().join("guest.rs"), GUEST).unwrap();
    Command::new(env!("CARGO"))
        .args(["build", "--offline", "--target-dir", "target"])
        .env("RUSTFLAGS", "--deny warnings")
        .current_dir(&directory)
        .output()
        .unwrap()
}

#[test]
fn only_the_default_features_need_the_standard_library() {
    let without = build_guest(false);
    assert!(without.status.success(), "{without:?}");
    let with = String::from_utf8(build_guest(true).stderr).unwrap();
    assert!(with.contains("duplicate lang item"), "{with}");
}
