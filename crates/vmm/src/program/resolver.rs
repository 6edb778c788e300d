//! The host's name servers, for a guest that can reach them through a gateway.

use std::fs;
use std::net::Ipv4Addr;

/// The second has the real servers where the first names only systemd's own.
const FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// The lines for the guest's `/etc/resolv.conf`.
pub fn of_host() -> Option<String> {
    let read = |path| usable_lines(&fs::read_to_string(path).ok()?);
    FILES.into_iter().find_map(read)
}

/// The guest has only IPv4, and a loopback address would be its own.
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
