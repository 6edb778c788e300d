//! The devices, the bus that routes a vCPU's accesses to them, and the manager that makes, saves
//! and restores them by name.

mod bus;
mod event;
pub mod legacy;
mod manager;
pub mod virtio;

pub use manager::{DeviceManager, DevicesState};
