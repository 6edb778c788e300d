//! A machine's settings, as checked values. Nothing here opens a file or a device.

mod balloon;
mod builder;
mod chipset;
mod devices;
mod drive;
mod emulator_filter;
mod entropy;
mod interface;
mod machine;
mod rate_limit;
mod share;
mod spin_boost;
mod vsock;

pub use balloon::Balloon;
pub use builder::ConfigBuilder;
pub use chipset::Chipset;
pub use devices::MAX_VIRTIO_DEVICES;
pub use drive::{Cache, Drive};
pub use emulator_filter::EmulatorFilter;
pub use entropy::Entropy;
pub use interface::{Interface, Ipv4Settings, MacAddress};
pub use machine::Machine;
pub use rate_limit::{RateLimit, TokenBucket};
pub use share::Share;
pub use spin_boost::SpinBoost;
pub use vsock::Vsock;
