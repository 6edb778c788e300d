//! Brings network interfaces up, through the ioctls of netdevice(7).

use std::ffi::c_ulong;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use crate::sys::{check, ioctl};

const SIOCADDRT: c_ulong = 0x890b;
const SIOCGIFFLAGS: c_ulong = 0x8913;
const SIOCSIFFLAGS: c_ulong = 0x8914;
const SIOCSIFADDR: c_ulong = 0x8916;
const SIOCSIFNETMASK: c_ulong = 0x891c;
const AF_INET: u8 = 2;
const IFF_UP: u8 = 1;
const RTF_UP_AND_GATEWAY: u8 = 3;

/// Room for a `struct rtentry`, or the shorter `struct ifreq`.
#[repr(C, align(8))]
struct Argument([u8; 120]);

// Where their fields are.
const INTERFACE_NAME: usize = 0;
const INTERFACE_VALUE: usize = 16;
const ROUTE_DESTINATION: usize = 8;
const ROUTE_GATEWAY: usize = 24;
const ROUTE_FLAGS: usize = 56;

/// `addresses` has none, an address and its mask, or those and a gateway.
pub fn bring_up(name: &str, addresses: &[Ipv4Addr]) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let call = |request, fields: &[(usize, &[u8])]| {
        let mut argument = Argument([0; _]);
        for &(offset, bytes) in fields {
            argument.0[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        // SAFETY: `argument` is large enough for each request here, and its pointers are null.
        check(unsafe { ioctl(socket.as_raw_fd(), request, &mut argument) }).map(|_| argument.0)
    };
    let name = (INTERFACE_NAME, name.as_bytes());
    for (request, address) in [SIOCSIFADDR, SIOCSIFNETMASK].into_iter().zip(addresses) {
        call(
            request,
            &[name, (INTERFACE_VALUE, &socket_address(*address))],
        )?;
    }
    let flags = &mut call(SIOCGIFFLAGS, &[name])?[INTERFACE_VALUE..][..2];
    flags[0] |= IFF_UP;
    call(SIOCSIFFLAGS, &[name, (INTERFACE_VALUE, flags)])?;
    if let Some(&gateway) = addresses.get(2) {
        let default_route: [(_, &[u8]); _] = [
            (ROUTE_DESTINATION, &socket_address(Ipv4Addr::UNSPECIFIED)),
            (ROUTE_GATEWAY, &socket_address(gateway)),
            (ROUTE_FLAGS, &[RTF_UP_AND_GATEWAY]),
        ];
        call(SIOCADDRT, &default_route)?;
    }
    Ok(())
}

/// The start of a `struct sockaddr_in`.
fn socket_address(address: Ipv4Addr) -> [u8; 8] {
    let [a, b, c, d] = address.octets();
    [AF_INET, 0, 0, 0, a, b, c, d]
}
