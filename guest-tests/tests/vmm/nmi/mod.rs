//! NMI passthrough, with Linux guests.

mod fitness;
mod owners;
mod pmis;
