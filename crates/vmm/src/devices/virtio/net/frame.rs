//! The sizes of frames.

use virtio_bindings::virtio_net::virtio_net_hdr_v1;

/// The virtio header, which comes before each frame.
pub const HEADER: usize = size_of::<virtio_net_hdr_v1>();
/// With that header: an Ethernet header alone, and the specification's largest.
pub const MIN_FRAME: usize = HEADER + 14;
pub const MAX_FRAME: usize = 65_562;
/// After so many frames one way, the other way has its turn.
pub const FRAMES_PER_TURN: usize = 64;
