//! The interrupt controllers and timers, which KVM emulates.

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::VmFd;

use super::layout;
use crate::config::Chipset;
use crate::error::{Context, Result};

pub fn create_chipset(vm: &VmFd, chipset: Chipset) -> Result<()> {
    vm.set_tss_address(layout::KVM_TSS)
        .context("place KVM's task state segment")?;
    vm.create_irq_chip()
        .context("create the interrupt controllers")?;
    if chipset == Chipset::Pc {
        // KVM then answers at port 0x61 too, by which Linux gates and reads the third timer.
        let config = kvm_pit_config {
            flags: KVM_PIT_SPEAKER_DUMMY,
            ..Default::default()
        };
        vm.create_pit2(config).context("create the PIT")?;
    }
    Ok(())
}
