//! The switchboard in a snapshot. A clone has none of the host's sockets, so it resets each of the
//! guest's connections. Listening sockets stay.

use serde::{Deserialize, Serialize};

use super::{Ports, Switchboard};

#[derive(Debug, Deserialize, Serialize)]
pub struct VsockState {
    /// The host's and the guest's port of each connection that the guest may still believe in.
    ports: Vec<[u32; 2]>,
    calls: u32,
    agent_is_listening: bool,
}

impl Switchboard {
    pub fn save(&self) -> VsockState {
        let ports = self.connections.keys().chain(&self.resets);
        VsockState {
            ports: ports.map(|ports| [ports.host, ports.guest]).collect(),
            calls: self.calls,
            agent_is_listening: self.agent.as_ref().is_some_and(|it| it.is_listening),
        }
    }

    pub fn restore(&mut self, state: &VsockState) {
        self.resets = (state
            .ports
            .iter()
            .map(|&[host, guest]| Ports { host, guest }))
        .collect();
        self.calls = state.calls;
        if let Some(agent) = &mut self.agent {
            agent.is_listening = state.agent_is_listening;
        }
    }
}
