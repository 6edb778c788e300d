//! Last branch records in a stock Linux guest: through `perf record`, and through `tallyvm-trace`.

mod isolation;
mod tracing;

use std::process::Command;

use tallyvm_guest_tests::NO_THROTTLING;

/// Keeps `perf record` from reading them, which takes longer than the rest of a test.
const NO_KERNEL_SYMBOLS: &str = "sysctl.kernel.kptr_restrict=2";

/// The start of a command that runs a guest with the LBR.
fn guest_with_lbr(mode: &str) -> Command {
    let mut tallyvm = Command::new("tallyvm");
    let cmdline = format!("{NO_THROTTLING} {NO_KERNEL_SYMBOLS}");
    tallyvm.args(["run", mode, "--pmu-lbr", "--cmdline", &cmdline]);
    tallyvm
}
