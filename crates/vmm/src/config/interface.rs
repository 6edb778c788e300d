//! A network interface's settings.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::RateLimit;
use crate::error::{Error, Result, invalid};

/// The least that IPv4 allows.
const MIN_MTU: u16 = 68;

/// A tap of the host's, which the guest sees as a virtio network card.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Interface {
    /// Its name in calls to the [`Vm`](crate::Vm).
    pub id: String,
    /// The tap's name. With `CAP_NET_ADMIN` a missing one is made, for as long as the VM lasts.
    pub tap: String,
    /// The guest's address. Without one, Linux picks one at random.
    pub mac: Option<MacAddress>,
    /// The MTU that the guest is told to use, from 68 up. The tap's own is left alone.
    pub mtu: Option<u16>,
    /// The guest's IPv4 settings. The agent applies them, so the guest needs a
    /// [program](crate::ConfigBuilder::program).
    pub ipv4: Option<Ipv4Settings>,
    /// The rate limit for frames to the guest.
    pub receive_limit: RateLimit,
    /// The rate limit for frames from the guest.
    pub transmit_limit: RateLimit,
}

/// A guest's IPv4 address and route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Ipv4Settings {
    /// Its own address.
    pub address: Ipv4Addr,
    /// The length of the network's prefix, up to 32.
    pub prefix: u8,
    /// Its default route, which must be in that network.
    pub gateway: Option<Ipv4Addr>,
}

/// An Ethernet address, written as in `06:00:ac:10:00:02`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct MacAddress([u8; 6]);

impl Interface {
    /// An interface with no address of its own, and no limits.
    pub fn new(id: impl Into<String>, tap: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            tap: tap.into(),
            mac: None,
            mtu: None,
            ipv4: None,
            receive_limit: RateLimit::default(),
            transmit_limit: RateLimit::default(),
        }
    }

    /// Checks the settings, as building a configuration will. It does not look for the tap.
    pub fn check(&self) -> Result<()> {
        // Linux would cut a longer name short, and make one up for an empty one or a pattern.
        let is_reserved = |c: char| c.is_ascii_whitespace() || "\0/:%".contains(c);
        if !(1..libc::IFNAMSIZ).contains(&self.tap.len()) || self.tap.contains(is_reserved) {
            return invalid(format!(
                "{:?} is not a tap's name; give 1 to 15 bytes, with no space, slash, colon or %",
                self.tap
            ));
        }
        self.ipv4.as_ref().map_or(Ok(()), Ipv4Settings::check)?;
        match self.mtu {
            Some(mtu @ ..MIN_MTU) => invalid(format!("an MTU is at least {MIN_MTU}, not {mtu}")),
            _ => Ok(()),
        }
    }
}

impl Ipv4Settings {
    /// Settings with no default route.
    pub fn new(address: Ipv4Addr, prefix: u8) -> Self {
        Self {
            address,
            prefix,
            gateway: None,
        }
    }

    pub(crate) fn mask(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(self.prefix.into()))
    }

    fn check(&self) -> Result<()> {
        let Self {
            address,
            prefix,
            gateway,
        } = *self;
        if prefix > 32 {
            return invalid(format!("an IPv4 prefix has at most 32 bits, not {prefix}"));
        }
        match gateway.filter(|gateway| gateway & self.mask() != address & self.mask()) {
            Some(gateway) => invalid(format!(
                "the gateway {gateway} is outside {address}/{prefix}; give the tap's address"
            )),
            None => Ok(()),
        }
    }
}

impl From<[u8; 6]> for MacAddress {
    fn from(bytes: [u8; 6]) -> Self {
        Self(bytes)
    }
}

impl From<MacAddress> for [u8; 6] {
    fn from(address: MacAddress) -> Self {
        address.0
    }
}

impl FromStr for MacAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let byte = |pair: &str| {
            let is_pair = pair.len() == 2 && !pair.starts_with('+');
            u8::from_str_radix(pair, 16).ok().filter(|_| is_pair)
        };
        let bytes: Option<Vec<_>> = text.splitn(7, ':').map(byte).collect();
        match bytes.map(<[u8; 6]>::try_from) {
            Some(Ok(bytes)) => Ok(Self(bytes)),
            _ => invalid(format!(
                "{text:?} is not a MAC address; write it as in 06:00:ac:10:00:02"
            )),
        }
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mac_address_is_six_pairs_of_hexadecimal_digits() {
        let address: MacAddress = "06:00:AC:10:0f:02".parse().unwrap();
        assert_eq!(address, [6, 0, 0xac, 0x10, 0xf, 2].into());
        assert_eq!(address.to_string(), "06:00:ac:10:0f:02");
        for end in ["", ":", ":2", ":+2", ":002", ":0g", ":é", ":02:03", ":02 "] {
            assert!(
                format!("06:00:ac:10:00{end}")
                    .parse::<MacAddress>()
                    .is_err(),
                "{end}"
            );
        }
    }
}
