//! What the socket device has carried.

/// What has passed through the socket device, the agent's connection included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VsockStatistics {
    /// Connections begun, by either side.
    pub connections_opened: u64,
    /// Connections that have ended.
    pub connections_closed: u64,
    /// Packets to the guest.
    pub packets_to_guest: u64,
    /// The data in them.
    pub bytes_to_guest: u64,
    /// Packets from the guest.
    pub packets_from_guest: u64,
    /// The data in them.
    pub bytes_from_guest: u64,
}
