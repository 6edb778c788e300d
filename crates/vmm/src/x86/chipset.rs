//! The hardware around the processors.

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::layout;
use crate::error::{Context, Result};

/// Which of the PC's old parts a machine has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Chipset {
    /// None: ACPI's hardware-reduced platform, which boots soonest. Linux ignores the PICs on it,
    /// so it needs the APICs for interrupts and kvmclock for the time.
    #[default]
    Reduced,
    /// The PICs, the PIT, a real-time clock and ACPI's fixed registers.
    Pc,
}

impl Chipset {
    pub fn create(self, vm: &VmFd) -> Result<()> {
        vm.set_tss_address(layout::KVM_TSS)
            .context("place KVM's task state segment")?;
        vm.create_irq_chip()
            .context("create the interrupt controllers")?;
        if self == Self::Pc {
            // KVM then answers at port 0x61 too, by which Linux gates and reads the third timer.
            let config = kvm_pit_config {
                flags: KVM_PIT_SPEAKER_DUMMY,
                ..Default::default()
            };
            vm.create_pit2(config).context("create the PIT")?;
        }
        Ok(())
    }

    /// The interrupt of the virtio device with this index.
    pub fn virtio_irq(self, index: u32) -> u32 {
        match self {
            Self::Reduced => layout::FIRST_VIRTIO_IRQ + index,
            Self::Pc => layout::PC_VIRTIO_IRQS[index as usize % layout::PC_VIRTIO_IRQS.len()],
        }
    }
}
