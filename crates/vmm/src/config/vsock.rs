//! The socket device's settings.

use std::path::PathBuf;

use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};

/// Streams between the guest's `AF_VSOCK` sockets and Unix sockets on the host, by Firecracker's
/// protocol.
///
/// To call the guest's port 52, connect to `uds_path`, send `CONNECT 52\n`, and read a line that
/// starts with `OK`. To take the guest's calls to the host's port 52, listen at `uds_path` with
/// `_52` added.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Vsock {
    /// The guest's address: 3, the default, or more. Machines may have the same one.
    pub guest_cid: u32,
    /// Where the machine listens, from its start. The socket's file stays when the machine ends,
    /// and the next machine replaces it.
    pub uds_path: PathBuf,
}

impl Vsock {
    pub(crate) const FIRST_GUEST_CID: u32 = 3;

    /// A device that listens at `uds_path`.
    pub fn new(uds_path: impl Into<PathBuf>) -> Self {
        Self {
            guest_cid: Self::FIRST_GUEST_CID,
            uds_path: uds_path.into(),
        }
    }

    /// Checks the values, as [`ConfigBuilder::build`](crate::ConfigBuilder::build) does.
    pub fn check(&self) -> Result<()> {
        let cid = self.guest_cid;
        let path = &self.uds_path;
        if !(Self::FIRST_GUEST_CID..u32::MAX).contains(&cid) {
            return invalid(format!(
                "the vsock CID {cid} is reserved; choose one from 3 to {}",
                u32::MAX - 1
            ));
        }
        if path.as_os_str().is_empty() || SocketAddrUnix::new(path).is_err() {
            return invalid(format!(
                "{path:?} cannot be the path of a vsock socket; give one of 1 to 108 bytes"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_cids_and_impossible_paths_are_refused() {
        let is_valid = |guest_cid, path: &str| {
            let mut settings = Vsock::new(path);
            settings.guest_cid = guest_cid;
            settings.check().is_ok()
        };
        assert!(is_valid(3, "v") && is_valid(u32::MAX - 1, &"v".repeat(108)));
        assert!(!is_valid(2, "v") && !is_valid(u32::MAX, "v"));
        assert!(!is_valid(3, "") && !is_valid(3, "v\0") && !is_valid(3, &"v".repeat(109)));
    }
}
