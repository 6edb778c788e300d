//! Programs that a test has as C source.

use std::path::{Path, PathBuf};
use std::process::Command;

use tallyvm_guest_tests::{Ran, in_lab};

/// Builds a static program with frame pointers, for [`Host::file`](tallyvm_guest_tests::Host::file).
/// No two tests may use one name.
pub fn compile(name: &str, source: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !in_lab() {
        let script = r#"printf %s "$1" | cc -xc - -O1 -fno-omit-frame-pointer -static -o "$0""#;
        let mut shell = Command::new("sh");
        Ran::of(shell.args(["-c", script]).arg(&program).arg(source)).output();
    }
    program
}
