//! What a drive has done.

/// Totals of what a drive has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriveStatistics {
    /// Reads that succeeded.
    pub reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// Writes that succeeded.
    pub writes: u64,
    /// Their bytes.
    pub written_bytes: u64,
    /// Flushes that succeeded.
    pub flushes: u64,
    /// Requests that failed by the guest's fault, such as those past the disk's end.
    pub invalid_requests: u64,
    /// Requests that failed on the host, as when its disk is full. A failed last sync of the
    /// drive's file counts too.
    pub host_errors: u64,
    /// The `errno` of the last of those.
    pub last_host_error: Option<i32>,
    /// Times that a request had to wait for the rate limit.
    pub throttled: u64,
    /// Times that the file was replaced.
    pub updates: u64,
}
