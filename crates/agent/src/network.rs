//! Brings network interfaces up, through the ioctls of netdevice(7).

use std::ffi::c_ulong;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use crate::ffi::{
    self, AF_INET, IFF_UP, RTF_GATEWAY, RTF_UP, SIOCADDRT, SIOCGIFFLAGS, SIOCSIFADDR, SIOCSIFFLAGS,
    SIOCSIFNETMASK,
};
use crate::sys::check;

/// A buffer for a `struct rtentry`, or for the shorter `struct ifreq`.
#[repr(C, align(8))]
struct Argument([u8; 120]);

// The offsets of their fields.
const INTERFACE_NAME: usize = 0;
const INTERFACE_VALUE: usize = 16;
const ROUTE_DESTINATION: usize = 8;
const ROUTE_GATEWAY: usize = 24;
const ROUTE_FLAGS: usize = 56;

/// `addresses` is empty, or holds an address, its netmask and optionally a gateway.
pub fn bring_up(name: &str, addresses: &[Ipv4Addr]) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let name = (INTERFACE_NAME, name.as_bytes());
    for (request, &address) in [SIOCSIFADDR, SIOCSIFNETMASK].into_iter().zip(addresses) {
        let address = sockaddr_in(address);
        ioctl(&socket, request, &[name, (INTERFACE_VALUE, &address)])?;
    }

    let Argument(reply) = ioctl(&socket, SIOCGIFFLAGS, &[name])?;
    let old_flags = u16::from_ne_bytes([reply[INTERFACE_VALUE], reply[INTERFACE_VALUE + 1]]);
    let flags = (old_flags | IFF_UP).to_ne_bytes();
    ioctl(&socket, SIOCSIFFLAGS, &[name, (INTERFACE_VALUE, &flags)])?;

    if let Some(&gateway) = addresses.get(2) {
        let default_route: [(_, &[u8]); _] = [
            (ROUTE_DESTINATION, &sockaddr_in(Ipv4Addr::UNSPECIFIED)),
            (ROUTE_GATEWAY, &sockaddr_in(gateway)),
            (ROUTE_FLAGS, &(RTF_UP | RTF_GATEWAY).to_ne_bytes()),
        ];
        ioctl(&socket, SIOCADDRT, &default_route)?;
    }
    Ok(())
}

/// Builds the argument from pairs of an offset and bytes, and returns it as the kernel left it.
fn ioctl(socket: &UdpSocket, request: c_ulong, fields: &[(usize, &[u8])]) -> io::Result<Argument> {
    let mut argument = Argument([0; _]);
    for &(offset, bytes) in fields {
        argument.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    // SAFETY: `argument` is large enough for each request in this file, and its pointers are null.
    check(unsafe { ffi::ioctl(socket.as_raw_fd(), request, &mut argument) })?;
    Ok(argument)
}

/// Returns a `struct sockaddr_in` with port 0, without its padding.
fn sockaddr_in(address: Ipv4Addr) -> [u8; 8] {
    let mut bytes = [0; _];
    bytes[..2].copy_from_slice(&AF_INET.to_ne_bytes());
    bytes[4..].copy_from_slice(&address.octets());
    bytes
}

#[cfg(test)]
mod tests {
    use std::alloc::Layout;
    use std::mem::offset_of;

    use libc::{ifreq, rtentry};

    use super::*;

    #[test]
    fn layouts_match_libc() {
        assert_eq!(Layout::new::<Argument>(), Layout::new::<rtentry>());
        assert!(size_of::<Argument>() >= size_of::<ifreq>());
        assert_eq!(INTERFACE_NAME, offset_of!(ifreq, ifr_name));
        assert_eq!(INTERFACE_VALUE, offset_of!(ifreq, ifr_ifru));
        assert_eq!(ROUTE_DESTINATION, offset_of!(rtentry, rt_dst));
        assert_eq!(ROUTE_GATEWAY, offset_of!(rtentry, rt_gateway));
        assert_eq!(ROUTE_FLAGS, offset_of!(rtentry, rt_flags));
    }

    #[test]
    fn an_address_follows_its_family_and_port() {
        let bytes = sockaddr_in(Ipv4Addr::new(10, 0, 2, 15));
        assert_eq!(bytes, [2, 0, 0, 0, 10, 0, 2, 15]);
    }
}
