//! The steps that joined windows are made of.

use crate::trace::{Branch, Loss};

/// One step of a whole run, trampoline included.
#[derive(Clone, Copy, Debug)]
pub enum Piece {
    Branch(Branch),
    Gap(Loss),
    /// A sample found the thread at this address.
    Seen(u64),
}

impl Piece {
    /// Returns where the thread was after this step.
    pub fn address(&self) -> Option<u64> {
        match *self {
            Self::Branch(branch) => Some(branch.to),
            Self::Gap(_) => None,
            Self::Seen(address) => Some(address),
        }
    }
}
