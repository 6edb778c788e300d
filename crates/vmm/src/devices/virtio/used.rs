//! What `virtio-queue` lacks for the used ring (virtio 1.2, sections 2.7.7 and 2.7.8).

use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::DriverFault;
use crate::memory::GuestRam;

/// Both rings start with their flags and their index.
const RING_HEADER: u64 = 4;

/// Returns a buffer without showing it yet: the driver sees it with the next `add_used`.
pub fn add_unseen(
    queue: &mut Queue,
    memory: &GuestRam,
    head: u16,
    length: u32,
) -> Result<(), DriverFault> {
    let offset = RING_HEADER + 8 * u64::from(queue.next_used() % queue.size());
    memory.write_obj([u32::from(head), length], at(queue.used_ring(), offset)?)?;
    queue.set_next_used(queue.next_used().wrapping_add(1));
    Ok(())
}

/// Whether the driver has asked to hear of the buffers that were used from index `since` on.
pub fn wants_interrupt(queue: &Queue, memory: &GuestRam, since: u16) -> Result<bool, DriverFault> {
    // The driver states its wish and then reads our index; we wrote that, and now read the wish.
    fence(Ordering::SeqCst);
    let load = |offset| -> Result<u16, DriverFault> {
        Ok(memory.load(at(queue.avail_ring(), offset)?, Ordering::Relaxed)?)
    };
    Ok(if queue.event_idx_enabled() {
        let awaited = load(RING_HEADER + 2 * u64::from(queue.size()))?;
        awaited.wrapping_sub(since) < queue.next_used().wrapping_sub(since)
    } else {
        u32::from(load(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0
    })
}

fn at(ring: u64, offset: u64) -> Result<GuestAddress, DriverFault> {
    ring.checked_add(offset)
        .map(GuestAddress)
        .ok_or(DriverFault)
}
