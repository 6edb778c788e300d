//! The addresses of the guest's network interfaces, and its name servers.

use std::fs;
use std::net::Ipv4Addr;

use tallyvm_protocol::{Frames, Kind};

/// If the first names only systemd's local resolver, the second has the real servers.
const RESOLV_CONF_FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// The IPv4 settings of one of the guest's network interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipv4 {
    /// The interface's own address.
    pub address: Ipv4Addr,
    /// The subnet mask, such as 255.255.255.0.
    pub mask: Ipv4Addr,
    /// The default gateway. A guest that has one also gets the host's name servers.
    pub gateway: Option<Ipv4Addr>,
}

pub fn add_interfaces(frames: &mut Frames, interfaces: &[Option<Ipv4>]) {
    let has_gateway = interfaces.iter().flatten().any(|ip| ip.gateway.is_some());
    if has_gateway && let Some(lines) = resolv_conf() {
        frames.add(Kind::Resolver, [lines]);
    }
    for (index, ip) in interfaces.iter().enumerate() {
        let addresses = ip.as_ref().map(format_addresses).unwrap_or_default();
        frames.add(Kind::Interface, [format!("eth{index}"), addresses]);
    }
}

fn format_addresses(ip: &Ipv4) -> String {
    match ip.gateway {
        Some(gateway) => format!("{} {} {gateway}", ip.address, ip.mask),
        None => format!("{} {}", ip.address, ip.mask),
    }
}

/// Returns the guest's `/etc/resolv.conf`, if the host has a name server that the guest can use.
fn resolv_conf() -> Option<String> {
    let read = |path| usable_lines(&fs::read_to_string(path).ok()?);
    RESOLV_CONF_FILES.into_iter().find_map(read)
}

/// Drops the servers that the guest cannot reach: it has only IPv4, and a loopback address would be
/// its own. Returns `None` if no server is left.
fn usable_lines(text: &str) -> Option<String> {
    let mut lines = String::new();
    let mut has_server = false;
    for line in text.lines() {
        let mut words = line.split_whitespace();
        match (words.next(), words.next().map(str::parse::<Ipv4Addr>)) {
            (Some("nameserver"), Some(Ok(address))) if !address.is_loopback() => has_server = true,
            (Some("search" | "domain" | "options"), _) => {}
            _ => continue,
        }
        lines += line;
        lines += "\n";
    }
    has_server.then_some(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_servers_that_a_guest_can_reach_are_kept() {
        let local = "# made\nnameserver 127.0.0.53\nnameserver ::1\nsearch example.org\r\n";
        assert_eq!(usable_lines(local), None);
        assert_eq!(
            usable_lines(&format!("{local}nameserver 192.0.2.1")).unwrap(),
            "search example.org\nnameserver 192.0.2.1\n"
        );
    }
}
