//! A reply that is ready, or one that is still to come.

use std::sync::mpsc::Receiver;

use crate::Reply;

/// What a request's handler returns.
pub enum Answer {
    /// The reply is ready.
    Now(Reply),
    /// The reply will arrive on this channel. Only the client that asked waits for it.
    /// [`Server::wait`](super::Server::wait) checks the channel once, before it blocks.
    Later(Receiver<Reply>),
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self::Now(reply)
    }
}
