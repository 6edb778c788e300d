//! The init of a tallyvm guest. It runs one program for the host, over vsock.
//!
//! This crate is an internal part of `tallyvm`, which is its only intended user.

mod disks;
mod init;
mod network;
pub mod protocol;
mod sys;

pub use init::main;

/// The agent as a static executable, whose entry point is [`main`].
#[cfg(not(executable))]
pub static EXECUTABLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
