//! What a network interface has carried.

/// Totals of what a network interface has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterfaceStatistics {
    /// To the guest.
    pub received: Traffic,
    /// From the guest.
    pub transmitted: Traffic,
}

/// Totals for one direction of a network interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Frames delivered. With offloads, one may stand for many on a wire.
    pub packets: u64,
    /// Their bytes, with 12 for each one's virtio header.
    pub bytes: u64,
    /// Frames dropped as too short or too long.
    pub malformed: u64,
    /// Calls on the tap that failed, as writes do while it is down.
    pub host_errors: u64,
    /// Times that a frame had to wait for the rate limit.
    pub throttled: u64,
}

impl Traffic {
    pub(super) fn count(&mut self, length: usize) {
        self.packets += 1;
        self.bytes += length as u64;
    }
}
