//! What the fuzz targets call. Each takes any bytes, and panics if something that must hold fails.

pub use crate::devices::virtio::balloon::exercise::exercise as balloon;
pub use crate::devices::virtio::block::exercise::exercise as block;
pub use crate::devices::virtio::entropy::exercise::exercise as entropy;
pub use crate::devices::virtio::net::exercise::exercise as net;
pub use crate::devices::virtio::vsock::exercise::exercise as vsock;
