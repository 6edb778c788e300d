#![allow(clippy::cast_possible_truncation)]

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::{fs, iter};

use rustix::process::{Resource, getrlimit, setrlimit};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use super::exercise::*;
use super::muxer::{MAX_CONNECTIONS, MAX_PENDING_RESETS, WIDE_WINDOW, capacity};
use super::packet::*;
use super::*;
use crate::devices::virtio::driver::{MEMORY, for_each_seed};

const PORTS: Ports = Ports {
    host: LISTENING,
    guest: 9,
};

impl Rig {
    fn connect(&mut self, ports: Ports, window: u32) -> UnixStream {
        self.send(header(ports, REQUEST, window), &[]);
        assert_eq!(self.replies(), [(RESPONSE, 0, vec![])]);
        self.accept().unwrap()
    }

    fn shut_down(&mut self, flags: u32) {
        let shutdown = header(PORTS, SHUTDOWN, 100);
        self.send(Header { flags, ..shutdown }, &[]);
    }

    /// The operation, flags and data of each packet that waits for the guest.
    fn replies(&mut self) -> Vec<(u16, u32, Vec<u8>)> {
        let packets = iter::from_fn(|| self.receive());
        Vec::from_iter(packets.map(|(header, data)| (header.op, header.flags, data)))
    }
}

fn connected(window: u32) -> (Rig, UnixStream) {
    let mut rig = Rig::new();
    let host = rig.connect(PORTS, window);
    (rig, host)
}

/// What has reached the host's socket, and whether its end has.
fn drain(mut socket: &UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let result = socket.read_to_end(&mut bytes);
    let is_open = result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    (bytes, !is_open)
}

#[test]
fn the_guest_calls_the_socket_named_for_the_port() {
    let (mut rig, mut host) = connected(100);
    assert_eq!(rig.driver.get(VIRTIO_MMIO_CONFIG), CID);
    host.write_all(b"question").unwrap();
    assert_eq!(rig.replies(), [(DATA, 0, b"question".into())]);
    rig.send(header(PORTS, DATA, 100), b"answer");
    assert_eq!(drain(&host), (b"answer".into(), false));
    rig.shut_down(CLOSED);
    assert_eq!(drain(&host), (vec![], true));
    assert_eq!(rig.replies(), [(RESET, 0, vec![])]);

    rig.send(header(Ports { host: 5, ..PORTS }, REQUEST, 100), &[]);
    assert_eq!(rig.replies(), [(RESET, 0, vec![])]);
}

#[test]
fn a_call_to_the_agent_waits_for_its_knock_and_gets_no_line() {
    let mut rig = Rig::new();
    let port = tallyvm_protocol::PORT;
    assert_eq!(rig.replies(), []);
    rig.send(
        header(
            Ports {
                host: port,
                guest: 1,
            },
            REQUEST,
            100,
        ),
        &[],
    );
    assert_eq!(rig.replies(), [(RESET, 0, vec![]), (REQUEST, 0, vec![])]);
    let ports = Ports {
        host: 1 << 30,
        guest: port,
    };
    rig.send(header(ports, RESPONSE, 100), &[]);
    rig.send(header(ports, DATA, 100), b"hello");
    assert_eq!(drain(&rig.to_agent), (b"hello".into(), false));
}

#[test]
fn a_clone_resets_the_connections_that_were_open() {
    let (rig, _host) = connected(100);
    let state = rig.driver.core.inspect(VsockDevice::save).unwrap().unwrap();
    let mut clone = Rig::new();
    clone
        .driver
        .core
        .update(|device| device.restore(&state))
        .unwrap();
    let (reset, _) = clone.receive().unwrap();
    let op = reset.op;
    let host = reset.src_port;
    let guest = reset.dst_port;
    assert_eq!((op, host, guest), (RESET, PORTS.host, PORTS.guest));
}

#[test]
fn the_host_names_a_port_and_hears_whether_the_guest_took_the_call() {
    let mut rig = Rig::new();
    let mut host = rig.call(b"conn");
    assert_eq!(rig.replies(), []);
    host.write_all(b"ect 52\r\nearly").unwrap();
    let (request, _) = rig.receive().unwrap();
    let op = request.op;
    let port = request.dst_port;
    assert_eq!((op, port), (REQUEST, 52));
    assert_eq!(drain(&host), (vec![], false));
    let ports = |host| Ports { host, guest: 52 };
    rig.send(header(ports(request.src_port), RESPONSE, 100), &[]);
    assert_eq!(drain(&host), (b"OK 1073741824\n".into(), false));
    assert_eq!(rig.replies(), [(DATA, 0, b"early".into())]);

    let refused = rig.call(b"CONNECT 52\n");
    let (request, _) = rig.receive().unwrap();
    rig.send(header(ports(request.src_port), RESET, 0), &[]);
    assert_eq!(drain(&refused), (vec![], true));
    assert_eq!(rig.replies(), []);
}

#[test]
fn a_caller_that_says_anything_else_is_hung_up_on() {
    let mut rig = Rig::new();
    for greeting in [
        &b"CONNECT\n"[..],
        b"CONNECT -1\n",
        b"CONNECT 4294967295\n",
        b"CONNECT 4294967296\n",
        b"LISTEN 52\n",
        b"\xff 52\n",
        &[b' '; 32],
    ] {
        assert_eq!(drain(&rig.call(greeting)), (vec![], true), "{greeting:?}");
    }
    assert_eq!(rig.replies(), []);
}

#[test]
fn each_direction_can_end_by_itself() {
    let (mut rig, host) = connected(100);
    host.shutdown(Shutdown::Write).unwrap();
    assert_eq!(rig.replies(), [(SHUTDOWN, NO_MORE_SENDS, vec![])]);
    rig.send(header(PORTS, DATA, 100), b"late");
    assert_eq!(drain(&host), (b"late".into(), false));
    drop(host);
    assert_eq!(rig.replies(), [(SHUTDOWN, CLOSED, vec![])]);

    let mut host = rig.connect(PORTS, 100);
    rig.shut_down(NO_MORE_SENDS);
    assert_eq!(drain(&host), (vec![], true));
    host.write_all(b"late").unwrap();
    assert_eq!(rig.replies(), [(DATA, 0, b"late".into())]);
}

#[test]
fn the_hosts_last_words_reach_a_guest_that_is_still_talking() {
    let (mut rig, mut host) = connected(100);
    rig.send(header(PORTS, DATA, 100), b"unread");
    host.write_all(b"goodbye").unwrap();
    host.shutdown(Shutdown::Both).unwrap();
    rig.send(header(PORTS, DATA, 100), b"more");
    let expected = [(DATA, 0, b"goodbye".into()), (SHUTDOWN, CLOSED, vec![])];
    assert_eq!(rig.replies(), expected);
}

#[test]
fn a_slow_reader_gets_all_that_the_guest_sent_before_its_reset() {
    let (mut rig, host) = connected(WIDE_WINDOW);
    for _ in 0..6 {
        rig.send(header(PORTS, DATA, WIDE_WINDOW), &[7; 64 << 10]);
    }
    rig.send(header(PORTS, RESET, 0), &[]);
    // Until then the ports are taken.
    rig.send(header(PORTS, REQUEST, 100), &[]);
    assert_eq!(rig.replies().pop(), Some((RESET, 0, vec![])));
    let (early, _) = drain(&host);
    rig.driver.settle();
    let (late, has_ended) = drain(&host);
    assert!(!late.is_empty() && has_ended);
    assert_eq!(early.len() + late.len(), 6 * (64 << 10));
}

#[test]
fn the_host_sends_no_more_than_the_guests_window() {
    let (mut rig, mut host) = connected(4);
    host.write_all(b"abcdefgh").unwrap();
    let asking = (CREDIT_REQUEST, 0, vec![]);
    assert_eq!(rig.replies(), [(DATA, 0, b"abcd".into()), asking.clone()]);
    let mut update = header(PORTS, CREDIT_UPDATE, 4);
    update.fwd_cnt = 3;
    rig.send(update, &[]);
    assert_eq!(rig.replies(), [(DATA, 0, b"efg".into()), asking]);
}

#[test]
fn a_guest_that_shrinks_its_window_gets_the_credit_that_it_then_waits_for() {
    let (mut rig, _host) = connected(WIDE_WINDOW);
    rig.send(header(PORTS, DATA, WIDE_WINDOW), &[0; 32 << 10]);
    assert_eq!(rig.replies(), []);
    rig.send(header(PORTS, CREDIT_UPDATE, 16 << 10), &[]);
    let (update, _) = rig.receive().unwrap();
    assert_eq!((update.op, update.fwd_cnt), (CREDIT_UPDATE, 32 << 10));
    assert_eq!(rig.replies(), []);
}

#[test]
fn a_busy_connection_does_not_starve_another() {
    let (mut rig, mut busy) = connected(1 << 20);
    let mut quiet = rig.connect(Ports { guest: 10, ..PORTS }, 100);
    busy.write_all(&[0; 100_000]).unwrap();
    quiet.write_all(b"me too").unwrap();
    assert!(rig.replies()[..2].contains(&(DATA, 0, b"me too".into())));
}

#[test]
fn a_guest_that_breaks_a_connections_rules_loses_only_that_one() {
    let misdeeds: [fn(&mut Rig); 5] = [
        |rig| (0..16).for_each(|_| rig.send(header(PORTS, DATA, 100), &[0; 64 << 10])),
        |rig| rig.send(header(PORTS, DATA, 100), &[0; (64 << 10) + 1]),
        |rig| rig.send(header(PORTS, RESPONSE, 100), &[]),
        |rig| rig.send(header(PORTS, 99, 100), &[]),
        |rig| {
            let data = header(PORTS, DATA, 100);
            rig.send_as_it_is(Header { len: 6, ..data }, b"short");
        },
    ];
    let mut rig = Rig::new();
    let bystander = rig.connect(Ports { guest: 10, ..PORTS }, 100);
    for misdeed in misdeeds {
        let host = rig.connect(PORTS, 100);
        misdeed(&mut rig);
        assert!(rig.replies().contains(&(RESET, 0, vec![])) && drain(&host).1);
    }
    assert!(!drain(&bystander).1);
}

#[test]
fn floods_of_calls_are_refused_past_the_limit() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let mut rig = Rig::new();
    let mut hosts = Vec::new();
    for guest in 0..2000 {
        rig.send(header(Ports { guest, ..PORTS }, REQUEST, 100), &[]);
        hosts.extend(rig.accept());
    }
    // The call that waits for the agent has a place too.
    assert_eq!(hosts.len(), MAX_CONNECTIONS - 1);
    assert_eq!(drain(&rig.call(b"CONNECT 52\n")), (vec![], true));
    let replies = Vec::from_iter(iter::from_fn(|| Some(rig.receive()?.0)));
    assert_eq!(replies.len(), hosts.len() + MAX_PENDING_RESETS);
    let windows: u32 = replies.iter().map(|reply| reply.buf_alloc).sum();
    assert!(windows < 67 << 20);

    // A place is free again once the guest has heard that the host hung up.
    hosts.pop().unwrap().shutdown(Shutdown::Both).unwrap();
    assert_eq!(rig.replies(), [(SHUTDOWN, CLOSED, vec![])]);
    let guest = 2000;
    rig.connect(Ports { guest, ..PORTS }, 100);
}

#[test]
fn a_quarter_of_the_descriptors_is_kept_from_the_guest() {
    // A shell's usual limit, the jailer's, and none.
    let limits = [Some(1024), Some(2048), None];
    assert_eq!(limits.map(capacity), [768, 1023, 1023]);
}

#[test]
fn a_bad_descriptor_stops_the_device_and_ends_its_connections() {
    for (queue, buffer) in [
        (TX, (MEMORY, 64, false)),
        (TX, (u64::MAX, 64, false)),
        (TX, (TX_BUFFER, 43, false)),
        (RX, (RX_BUFFER, 44, true)),
        (RX, (RX_BUFFER, 4096, false)),
    ] {
        let mut rig = Rig::new();
        rig.send(header(PORTS, REQUEST, 100), &[]);
        rig.driver.offer(queue, &[buffer]);
        rig.driver.settle();
        let host = rig.accept().unwrap();
        assert!(rig.driver.needs_reset() && drain(&host).1, "{buffer:?}");
        rig.driver.restart();
        rig.connect(PORTS, 100);
    }
}

#[test]
fn only_a_dead_socket_is_replaced() {
    let rig = Rig::new();
    let listen = || Vsock::new(&rig.path).probe();
    let refusal = || listen().unwrap_err().to_string();
    assert!(refusal().ends_with("remove it, or choose another path"));
    rig.driver.core.update(VsockDevice::close);
    listen().unwrap();
    assert!(!rig.path.exists());
    fs::write(&rig.path, "precious").unwrap();
    assert!(refusal().ends_with("remove it, or choose another path"));
    assert_eq!(fs::read(&rig.path).unwrap(), b"precious");
}

#[test]
fn streams_arrive_whole_however_the_two_sides_take_turns() {
    const LENGTH: usize = 600_000;
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut stream = vec![0; LENGTH];
        random.fill(&mut stream);
        let window = random.u32(2000..300_000);
        let (mut rig, mut host) = connected(window);
        let mut host_sent = 0;
        let mut guest_sent = 0;
        let mut limit = WIDE_WINDOW as usize;
        let mut host_got = Vec::new();
        let mut guest_got = Vec::new();
        let is_done = (0..50_000).any(|_| {
            let mut packet = header(PORTS, DATA, window);
            packet.fwd_cnt = guest_got.len() as u32;
            let size = random.usize(..64 << 10);
            match random.u8(..8) {
                0 => {
                    let rest = &stream[host_sent..LENGTH.min(host_sent + size)];
                    host_sent += host.write(rest).unwrap_or(0);
                }
                1 => _ = (&host).take(size as u64).read_to_end(&mut host_got),
                2 | 3 => {
                    let end = (guest_sent + size).min(limit).min(LENGTH);
                    rig.send(packet, &stream[guest_sent..end]);
                    guest_sent = end;
                }
                _ => {
                    if let Some((header, data)) = rig.receive() {
                        limit = (header.fwd_cnt + header.buf_alloc) as usize;
                        guest_got.extend(data);
                    }
                }
            }
            host_got.len() == LENGTH && guest_got.len() == LENGTH
        });
        let is_whole = is_done && host_got == stream && guest_got == stream;
        assert!(is_whole, "seed {seed}");
    }
}

#[test]
fn the_device_stays_within_its_bounds_whatever_either_side_does() {
    for_each_seed(300, exercise);
}
