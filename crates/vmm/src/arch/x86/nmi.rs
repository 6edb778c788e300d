//! NMIs from the VMM.

use kvm_bindings::kvm_msi;
use kvm_ioctls::VmFd;

use super::layout;
use crate::error::{Context, Error, Result};

const DESTINATION_SHIFT: u32 = 12;
const DELIVERY_MODE_NMI: u32 = 0b100 << 8;

/// Sends a message-signalled interrupt, because `KVM_NMI` would wait for the vCPU to stop running.
pub fn inject_nmi(vm: &VmFd, apic_id: u8) -> Result<()> {
    let message = kvm_msi {
        address_lo: layout::LOCAL_APIC | u32::from(apic_id) << DESTINATION_SHIFT,
        data: DELIVERY_MODE_NMI,
        ..Default::default()
    };
    match vm.signal_msi(message) {
        Ok(1..) => Ok(()),
        // KVM's answer to a message for nobody is 0 or -1, which reads as EPERM.
        Err(error) if error.errno() != libc::EPERM => Err(error).context("inject an NMI"),
        _ => Err(Error::Guest(format!(
            "vCPU {apic_id} cannot take an NMI; the guest must leave its local APIC enabled, and \
             its ID as it was"
        ))),
    }
}
