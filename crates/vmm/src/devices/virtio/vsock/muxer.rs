//! Keeps the connections, and takes packets and the host's events to them.
//!
//! A packet or an event costs the same however many other connections there are.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::ops::Bound::{Excluded, Unbounded};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use tallyvm_protocol::PORT as AGENT_PORT;

use super::connection::{Broken, Connection};
use super::packet::{self, Header, Ports};
use super::statistics::VsockStatistics;
use super::unix::{self, BadHandshake, PendingClient};
use crate::error::{Context, Result};

/// Firecracker's limit. Clients that have yet to name a port count too.
pub const MAX_CONNECTIONS: usize = 1023;
/// A guest that provokes more resets than this, and does not collect them, loses the rest.
pub const MAX_PENDING_RESETS: usize = 256;

/// A wide window is quicker, and giving only a few of them bounds the memory.
pub const WIDE_WINDOW: u32 = 256 << 10;
const WIDE_WINDOWS: usize = 16;
const NARROW_WINDOW: u32 = 64 << 10;

/// The most sockets to attend to, and the most calls to accept, in one turn.
const BATCH: usize = 64;
/// The host's calls come from the ports between this and twice as much, as with Firecracker.
const FIRST_LOCAL_PORT: u32 = 1 << 30;
/// No connection has this port, so it marks the other sockets' events.
const ANY_PORT: u32 = u32::MAX;
const LISTENER: Ports = Ports {
    host: ANY_PORT,
    guest: ANY_PORT,
};
const INPUT: EventFlags = EventFlags::IN.union(EventFlags::ET);

pub struct Muxer {
    epoll: OwnedFd,
    capacity: usize,
    has_events: bool,
    listener: Option<(OwnedFd, PathBuf)>,
    has_incoming: bool,
    agent: Option<Agent>,
    /// By the host's port that each will have.
    pending: BTreeMap<u32, PendingClient>,
    calls: u32,
    connections: BTreeMap<Ports, Connection>,
    /// The connections that may have a packet for the guest. They take turns.
    ready: BTreeSet<Ports>,
    last_served: Ports,
    resets: VecDeque<Ports>,
    pub statistics: VsockStatistics,
}

/// The VMM's own connections to the guest's agent.
#[derive(Default)]
struct Agent {
    is_listening: bool,
    waiting: Vec<OwnedFd>,
}

/// The muxer in a snapshot. A clone has none of the host's sockets, so it resets each of the
/// guest's connections. Listening sockets stay.
#[derive(Debug, Deserialize, Serialize)]
pub struct MuxerState {
    /// The host's and the guest's port of each connection that the guest may still believe in.
    ports: Vec<[u32; 2]>,
    calls: u32,
    agent_is_listening: bool,
}

impl Muxer {
    pub fn save(&self) -> MuxerState {
        let ports = self.connections.keys().chain(&self.resets);
        MuxerState {
            ports: ports.map(|ports| [ports.host, ports.guest]).collect(),
            calls: self.calls,
            agent_is_listening: self.agent.as_ref().is_some_and(|it| it.is_listening),
        }
    }

    pub fn restore(&mut self, state: &MuxerState) {
        let ports = state.ports.iter();
        self.resets = ports.map(|&[host, guest]| Ports { host, guest }).collect();
        self.calls = state.calls;
        if let Some(agent) = &mut self.agent {
            agent.is_listening = state.agent_is_listening;
        }
    }
}

impl Muxer {
    pub fn connect_to_agent(&mut self, socket: OwnedFd) {
        if !self.is_full()
            && let Some(agent) = &mut self.agent
        {
            agent.waiting.push(socket);
        }
    }

    /// The agent's first connection only says that it listens, and is refused.
    fn is_agents_announcement(&mut self, ports: Ports) -> bool {
        let mut is_announcement = false;
        if ports.host == AGENT_PORT
            && let Some(agent) = &mut self.agent
        {
            is_announcement = !agent.is_listening;
            agent.is_listening = true;
        }
        self.connect_waiting_to_agent();
        is_announcement
    }

    fn connect_waiting_to_agent(&mut self) {
        let Some(agent) = self.agent.as_mut().filter(|agent| agent.is_listening) else {
            return;
        };
        for socket in std::mem::take(&mut agent.waiting) {
            let ports = Ports {
                host: self.next_local_port(),
                guest: AGENT_PORT,
            };
            if !self.connections.contains_key(&ports)
                && epoll::add(&self.epoll, &socket, token(ports), INPUT).is_ok()
            {
                let mut connection = Connection::from_host(ports, socket, self.window());
                connection.expects_line = false;
                self.add(ports, connection);
            }
        }
    }
}

impl Muxer {
    pub fn new(path: Option<&Path>, has_agent: bool) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC).context("create an epoll descriptor")?;
        let listen = |path: &Path| -> Result<_> {
            let listener = unix::listen(path).file_context("listen for vsock calls at", path)?;
            epoll::add(&epoll, &listener, token(LISTENER), INPUT).context("watch a socket")?;
            Ok((listener, path.into()))
        };
        Ok(Self {
            listener: path.map(listen).transpose()?,
            epoll,
            capacity: capacity(getrlimit(Resource::Nofile).current),
            has_events: false,
            has_incoming: false,
            agent: has_agent.then(Agent::default),
            pending: BTreeMap::new(),
            calls: 0,
            connections: BTreeMap::new(),
            ready: BTreeSet::new(),
            last_served: LISTENER,
            resets: VecDeque::new(),
            statistics: VsockStatistics::default(),
        })
    }

    /// Readable when `poll_host` has something to do.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Returns whether work is left.
    pub fn poll_host(&mut self, has_new_events: bool) -> bool {
        if self.has_events || has_new_events {
            let mut room = [MaybeUninit::uninit(); BATCH];
            let at_once = Timespec::default();
            let waited = epoll::wait(&self.epoll, &mut room, Some(&at_once));
            let events = waited.map_or(&[][..], |(events, _)| events);
            self.has_events = events.len() == BATCH;
            for event in events {
                match ports(event.data) {
                    LISTENER => self.has_incoming = true,
                    Ports {
                        host,
                        guest: ANY_PORT,
                    } => self.hear_caller(host),
                    ports => self.change(ports, |connection| connection.notice(event.flags)),
                }
            }
        }
        self.connect_waiting_to_agent();
        let has_more_calls = self.has_incoming && (0..BATCH).all(|_| self.accept_call());
        self.has_events || has_more_calls
    }

    /// Takes a packet from the guest. Its data is `None` if it is not all there.
    pub fn take_packet(&mut self, header: &Header, data: Option<&[u8]>) {
        let ports = header.guests_ports();
        self.statistics.packets_from_guest += 1;
        self.statistics.bytes_from_guest += data.map_or(0, |data| data.len() as u64);
        let data = data.filter(|_| header.kind == packet::STREAM);
        let outcome = match self.connections.get(&ports) {
            Some(connection) if !connection.guest_has_reset => {
                return self.change(ports, |it| it.receive(header, data.ok_or(Broken)?));
            }
            None if header.op == packet::REQUEST && data.is_some() => self.call_host(header),
            _ => Err(Broken),
        };
        if outcome.is_err() && header.op != packet::RESET {
            self.send_reset(ports);
        }
    }

    pub fn may_have_packets(&self) -> bool {
        !self.resets.is_empty() || !self.ready.is_empty()
    }

    /// The next packet for the guest, if there is one. Its data goes into `buffer`.
    pub fn next_packet(&mut self, buffer: &mut [u8]) -> Option<Header> {
        let header = match self.resets.pop_front() {
            Some(ports) => ports.to_guest(packet::RESET),
            None => self.next_from_connections(buffer)?,
        };
        self.statistics.packets_to_guest += 1;
        self.statistics.bytes_to_guest += u64::from(header.len);
        Some(header)
    }

    /// Ends the connections, of which a driver that starts afresh knows nothing.
    pub fn hang_up(&mut self) {
        self.statistics.connections_closed += self.connections.len() as u64;
        self.connections.clear();
        self.ready.clear();
        self.resets.clear();
    }

    pub fn close(&mut self) {
        self.hang_up();
        self.pending.clear();
        (self.listener, self.agent) = (None, None);
    }

    fn next_from_connections(&mut self, buffer: &mut [u8]) -> Option<Header> {
        loop {
            let mut later = self.ready.range((Excluded(self.last_served), Unbounded));
            let ports = *later.next().or(self.ready.first())?;
            self.last_served = ports;
            let connection = self.connections.get_mut(&ports)?;
            let Some(header) = connection.next_packet(buffer) else {
                self.ready.remove(&ports);
                continue;
            };
            if connection.is_over() {
                self.forget(ports);
            }
            return Some(header);
        }
    }

    fn is_full(&self) -> bool {
        let waiting = self.agent.as_ref().map_or(0, |agent| agent.waiting.len());
        self.connections.len() + self.pending.len() + waiting >= self.capacity
    }

    fn window(&self) -> u32 {
        if self.connections.len() < WIDE_WINDOWS {
            WIDE_WINDOW
        } else {
            NARROW_WINDOW
        }
    }

    /// Returns whether to try again. Without a descriptor to spare, calls wait for a later turn.
    fn accept_call(&mut self) -> bool {
        let Some((listener, _)) = &self.listener else {
            return false;
        };
        let socket = match rustix::net::accept_with(listener, unix::FLAGS) {
            Ok(socket) => socket,
            Err(errno) => {
                self.has_incoming = errno != Errno::AGAIN;
                return false;
            }
        };
        let host = self.next_local_port();
        let guest = ANY_PORT;
        if !self.is_full()
            && epoll::add(&self.epoll, &socket, token(Ports { host, guest }), INPUT).is_ok()
        {
            self.pending.insert(host, PendingClient::new(socket));
            self.hear_caller(host);
        }
        true
    }

    fn next_local_port(&mut self) -> u32 {
        let port = FIRST_LOCAL_PORT + self.calls % FIRST_LOCAL_PORT;
        self.calls = self.calls.wrapping_add(1);
        port
    }

    fn hear_caller(&mut self, host: u32) {
        let Some(mut caller) = self.pending.remove(&host) else {
            return;
        };
        let ports = match caller.read_handshake() {
            Ok(None) => return drop(self.pending.insert(host, caller)),
            Ok(Some(ANY_PORT)) | Err(BadHandshake) => return,
            Ok(Some(guest)) => Ports { host, guest },
        };
        if !self.connections.contains_key(&ports)
            && epoll::modify(&self.epoll, &caller.socket, token(ports), INPUT).is_ok()
        {
            let connection = Connection::from_host(ports, caller.socket, self.window());
            self.add(ports, connection);
        }
    }

    fn call_host(&mut self, request: &Header) -> Result<(), Broken> {
        let ports = request.guests_ports();
        if self.is_agents_announcement(ports) || self.is_full() || ports.guest == ANY_PORT {
            return Err(Broken);
        }
        let (_, path) = self.listener.as_ref().ok_or(Broken)?;
        let socket = unix::connect_to_port(path, ports.host).or(Err(Broken))?;
        epoll::add(&self.epoll, &socket, token(ports), INPUT).or(Err(Broken))?;
        self.add(
            ports,
            Connection::from_guest(request, socket, self.window()),
        );
        Ok(())
    }

    fn add(&mut self, ports: Ports, connection: Connection) {
        self.connections.insert(ports, connection);
        self.ready.insert(ports);
        self.statistics.connections_opened += 1;
    }

    /// Does something to a connection, and sees to what follows from it.
    fn change(&mut self, ports: Ports, act: impl FnOnce(&mut Connection) -> Result<(), Broken>) {
        let Some(connection) = self.connections.get_mut(&ports) else {
            return;
        };
        let interest = |connection: &Connection| match connection.backlog() {
            0 => INPUT,
            _ => INPUT | EventFlags::OUT,
        };
        let before = interest(connection);
        let outcome = act(connection).and_then(|()| match interest(connection) {
            same if same == before => Ok(()),
            new => {
                epoll::modify(&self.epoll, connection.socket(), token(ports), new).or(Err(Broken))
            }
        });
        match outcome {
            Ok(()) if connection.is_over() => self.forget(ports),
            Ok(()) => _ = self.ready.insert(ports),
            Err(Broken) => {
                self.forget(ports);
                self.send_reset(ports);
            }
        }
    }

    fn send_reset(&mut self, ports: Ports) {
        if self.resets.len() < MAX_PENDING_RESETS {
            self.resets.push_back(ports);
        }
    }

    fn forget(&mut self, ports: Ports) {
        self.ready.remove(&ports);
        let connection = self.connections.remove(&ports);
        self.statistics.connections_closed += u64::from(connection.is_some());
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn assert_bounds(&self) {
        let is_known = |ports| self.connections.contains_key(ports);
        assert!(self.ready.iter().all(is_known) && self.resets.len() <= MAX_PENDING_RESETS);
        assert!(self.connections.len() + self.pending.len() <= self.capacity);
        assert!((self.connections.values()).all(|it| it.backlog() <= WIDE_WINDOW as usize));
        let open = self.statistics.connections_opened - self.statistics.connections_closed;
        assert_eq!(open, self.connections.len() as u64);
    }
}

/// How many connections there may be in a process that can have so many descriptors. If a guest
/// could take them all, no client of the API could connect.
pub fn capacity(descriptors: Option<u64>) -> usize {
    let share = descriptors.and_then(|limit| usize::try_from(limit / 4 * 3).ok());
    share.map_or(MAX_CONNECTIONS, |share| share.min(MAX_CONNECTIONS))
}

fn token(ports: Ports) -> EventData {
    EventData::new_u64(u64::from(ports.host) << 32 | u64::from(ports.guest))
}

#[expect(clippy::cast_possible_truncation, reason = "it splits the value")]
fn ports(token: EventData) -> Ports {
    Ports {
        host: (token.u64() >> 32) as u32,
        guest: token.u64() as u32,
    }
}
