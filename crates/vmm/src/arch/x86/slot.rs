//! Where the guest finds a virtio device.

use super::layout;
use crate::config::Chipset;

/// The address of a device's registers, and its interrupt.
#[derive(Clone, Copy)]
pub struct MmioSlot {
    pub index: u32,
    pub address: u32,
    pub irq: u32,
}

impl MmioSlot {
    pub fn new(index: u32, chipset: Chipset) -> Self {
        let shared = layout::PC_VIRTIO_IRQS;
        Self {
            index,
            address: layout::VIRTIO_START + index * layout::VIRTIO_SIZE,
            irq: match chipset {
                Chipset::Reduced => layout::FIRST_VIRTIO_IRQ + index,
                Chipset::Pc => shared[index as usize % shared.len()],
            },
        }
    }

    /// The index of the slot that has `address`, and the offset in it.
    pub fn locate(address: u64) -> Option<(usize, u32)> {
        let address = u32::try_from(address).ok()?;
        let offset = address.checked_sub(layout::VIRTIO_START)?;
        let index = offset / layout::VIRTIO_SIZE;
        Some((index as usize, offset % layout::VIRTIO_SIZE))
    }
}
