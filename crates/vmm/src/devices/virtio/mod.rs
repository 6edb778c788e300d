//! Virtio 1.2. Each kind of device is a folder that implements [`Device`]. The [`VirtioCore`]
//! serves it whatever the transport, and a transport only decodes the guest's accesses.

mod attacher;
pub mod balloon;
pub mod block;
mod chain;
mod core;
mod device;
#[cfg(any(test, feature = "fuzzing"))]
mod driver;
pub mod entropy;
pub mod fs;
mod limiter;
mod mmio;
mod negotiation;
pub mod net;
#[cfg(test)]
mod tests;
mod used;
pub mod vsock;

pub use self::core::{CoreState, VirtioCore};
pub use attacher::{Attacher, Handles};
pub use device::DriverFault;
use device::{BackendEvents, Device, Next, QUEUE_SIZE, has_feature, padded};
pub use mmio::{MmioState, MmioTransport, Selectors};
pub use negotiation::{NegotiationState, SavedQueue};
