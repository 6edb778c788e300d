//! The MMIO transport (virtio 1.2, section 4.2).

mod interrupt;
mod transport;

pub use interrupt::MmioInterrupt;
pub use transport::{MmioState, MmioTransport, Selectors, connect_backend};
