//! VM entry's checks on NMIs, as far as KVM lets its user get them wrong.

use kvm_ioctls::{Kvm, VcpuExit};
use tallyvm_guest_tests::on_host;

use crate::bare_metal;

const INVALID_GUEST_STATE: u64 = 1 << 31 | 33;

/// Injects an NMI into a guest without memory, and returns the exit reason if the entry fails.
fn entry_failure(nmis_are_blocked: bool) -> Option<u64> {
    let vm = Kvm::new().unwrap().create_vm().unwrap();
    let mut vcpu = vm.create_vcpu(0).unwrap();
    let mut events = vcpu.get_vcpu_events().unwrap();
    events.nmi.injected = 1;
    events.nmi.masked = nmis_are_blocked.into();
    vcpu.set_vcpu_events(&events).unwrap();
    match vcpu.run().unwrap() {
        VcpuExit::FailEntry(reason, _) => Some(reason),
        _ => None,
    }
}

#[test]
fn entry_injects_no_nmi_under_virtual_nmi_blocking() {
    on_host(bare_metal().cpus(1), || {
        assert_eq!(entry_failure(false), None);
        assert_eq!(entry_failure(true), Some(INVALID_GUEST_STATE));
    });
}
