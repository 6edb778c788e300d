//! Linux's KVM selftests on each kind of host. `cargo lab selftests` runs their whole sweep.

use tallyvm_lab::{Cpu, HostKind, Lab, Sweep};

fn pass_on(host: HostKind) {
    let mut output = Vec::new();
    let result = Lab::from_env()
        .and_then(|lab| lab.run_selftests(host, Cpu::Skylake, Sweep::Slice, &mut output));
    print!("{}", String::from_utf8_lossy(&output));
    result.unwrap();
}

#[test]
#[ignore = "a sweep: `cargo lab check-all slow-tests` runs it"]
fn pass_on_the_emulated_vpmu() {
    pass_on(HostKind::Emulated);
}

#[test]
#[ignore = "a sweep: `cargo lab check-all slow-tests` runs it"]
fn pass_on_the_mediated_vpmu() {
    pass_on(HostKind::Mediated);
}

#[test]
#[ignore = "a sweep: `cargo lab check-all slow-tests` runs it"]
fn pass_on_the_patched_kernel() {
    pass_on(HostKind::Patched);
}

#[test]
#[ignore = "a sweep: `cargo lab check-all slow-tests` runs it"]
fn pass_with_passthrough_forced_on() {
    pass_on(HostKind::Switchable);
}
