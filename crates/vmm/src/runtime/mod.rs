//! A machine's threads, and the one state machine by which they run, pause and end.

mod lifecycle;
mod observation;
pub mod placement;
mod probe;
mod ram;
mod refusals;
mod threads;
pub mod vcpu;

pub use lifecycle::{Lifecycle, Saving};
pub use observation::{Observation, Scope};
pub use probe::Probe;
pub use refusals::Refusals;
pub use threads::{Threads, spawn_thread};
