//! The header of a vsock packet (virtio 1.2, section 5.10.6).
//!
//! The `virtio-vsock` crate wants a packet's data in one descriptor, but Linux spreads a large
//! packet over several.

use vm_memory::ByteValued;

pub const HOST_CID: u64 = 2;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

pub const NO_MORE_RECEIVES: u32 = 1;
pub const NO_MORE_SENDS: u32 = 2;
pub const CLOSED: u32 = NO_MORE_RECEIVES | NO_MORE_SENDS;

/// Its fields are little-endian, as the host is.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed)]
pub struct Header {
    pub src_cid: u64,
    pub dst_cid: u64,
    pub src_port: u32,
    pub dst_port: u32,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}

// SAFETY: it is integers without padding, so any bytes make a valid value.
unsafe impl ByteValued for Header {}

impl Header {
    /// The connection of a packet that the guest sent.
    pub fn guests_ports(&self) -> Ports {
        Ports {
            host: self.dst_port,
            guest: self.src_port,
        }
    }
}

/// What tells one connection from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

impl Ports {
    /// The device fills in the guest's CID.
    pub fn to_guest(self, op: u16) -> Header {
        Header {
            src_cid: HOST_CID,
            src_port: self.host,
            dst_port: self.guest,
            kind: STREAM,
            op,
            ..Default::default()
        }
    }
}
