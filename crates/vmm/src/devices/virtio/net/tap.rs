//! The host's side of a network device.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use libc::{c_int, c_short, c_uint};
use virtio_bindings::virtio_net::*;
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_ref, ioctl_with_val};

use super::frame::HEADER;
use crate::devices::virtio::{has_feature, padded};
use crate::error::{Context, Error, Result};

const CLONE_DEVICE: &str = "/dev/net/tun";

/// Each read or write is one frame, after its virtio header. Neither blocks.
pub struct Tap(pub(super) OwnedFd);

/// `struct ifreq`, with its union as flags.
#[repr(C, align(8))]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    flags: c_short,
    rest: [u8; 22],
}

impl Tap {
    pub fn open(name: &str) -> Result<Self> {
        let mut options = File::options();
        let options = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        let advise = |error: io::Error| {
            let remedy = "load the tun module; a container needs `--device /dev/net/tun`";
            io::Error::new(error.kind(), format!("{error}; {remedy}"))
        };
        let file = options.open(CLONE_DEVICE).map_err(advise);
        let tap = Self(file.file_context("open", CLONE_DEVICE.as_ref())?.into());
        tap.attach(name).map_err(|cause| Error::Tap {
            name: name.into(),
            cause,
        })?;
        Ok(tap)
    }

    #[expect(clippy::cast_possible_truncation, reason = "the constants fit")]
    fn attach(&self, name: &str) -> io::Result<()> {
        let mut request = Request {
            name: padded(name),
            flags: (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as c_short,
            rest: [0; _],
        };
        // SAFETY: `request` is a whole `struct ifreq`, which the call reads and rewrites.
        check(unsafe { ioctl_with_mut_ref(&self.0, libc::TUNSETIFF, &mut request) })?;
        let header_size = i32::try_from(HEADER).map_err(io::Error::other)?;
        // SAFETY: the call reads one `int`.
        check(unsafe { ioctl_with_ref(&self.0, libc::TUNSETVNETHDRSZ, &header_size) })?;
        // A tap keeps those of its last user.
        self.set_offloads(0)
    }

    /// Lets the host leave undone what a driver with these features can do without.
    pub fn set_offloads(&self, features: u64) -> io::Result<()> {
        // SAFETY: no pointer is passed.
        check(unsafe { ioctl_with_val(&self.0, libc::TUNSETOFFLOAD, offloads(features).into()) })
    }
}

pub fn offloads(features: u64) -> c_uint {
    let flags = [
        (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
        (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
        (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
        (VIRTIO_NET_F_GUEST_UFO, libc::TUN_F_UFO),
    ];
    // The others need the first.
    let is_usable =
        |bit| has_feature(features, VIRTIO_NET_F_GUEST_CSUM) && has_feature(features, bit);
    flags
        .into_iter()
        .filter(|&(bit, _)| is_usable(bit))
        .fold(0, |all, (_, flag)| all | flag)
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
