//! The VMM's own calls, to the guest's agent.

use std::os::fd::OwnedFd;

use rustix::event::epoll;
use tallyvm_protocol::PORT;

use super::{Connection, INPUT, Ports, Switchboard, token};

#[derive(Default)]
pub struct Agent {
    pub is_listening: bool,
    pub waiting: Vec<OwnedFd>,
}

impl Switchboard {
    pub fn call_agent(&mut self, socket: OwnedFd) {
        if let (false, Some(agent)) = (self.is_full(), &mut self.agent) {
            agent.waiting.push(socket);
        }
    }

    /// The agent's first call says that it listens, and is refused.
    pub(super) fn is_agents_knock(&mut self, ports: Ports) -> bool {
        let agent = self.agent.as_mut().filter(|_| ports.host == PORT);
        let is_knock = agent.is_some_and(|it| !std::mem::replace(&mut it.is_listening, true));
        self.ring_agent();
        is_knock
    }

    pub(super) fn ring_agent(&mut self) {
        let agent = self.agent.as_mut().filter(|agent| agent.is_listening);
        for socket in agent
            .map(|it| std::mem::take(&mut it.waiting))
            .unwrap_or_default()
        {
            let (host, guest) = (self.next_caller_port(), PORT);
            let ports = Ports { host, guest };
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
