//! Which CPUs Linux takes for the threads of one core.

use std::fs;

use tallyvm_guest_tests::{Host, on_host};

use crate::bare_metal;

/// The state of SMT, and each CPU's siblings.
fn threads(host: Host, cpus: u8) -> (String, Vec<String>) {
    on_host(host.cpus(cpus), || {
        let read = |name: &str| {
            let text = fs::read_to_string(format!("/sys/devices/system/cpu/{name}"));
            text.unwrap().trim().to_owned()
        };
        let siblings = |cpu| read(&format!("cpu{cpu}/topology/thread_siblings_list"));
        (read("smt/control"), (0..cpus).map(siblings).collect())
    })
}

#[test]
fn each_cpu_is_a_core_by_default() {
    let (smt, siblings) = threads(bare_metal(), 3);
    assert_eq!(smt, "notsupported");
    assert_eq!(siblings, ["0", "1", "2"]);
}

#[test]
fn smt_pairs_the_cpus() {
    let (smt, siblings) = threads(bare_metal().smt(), 4);
    assert_eq!(smt, "on");
    assert_eq!(siblings, ["0-1", "0-1", "2-3", "2-3"]);
}
