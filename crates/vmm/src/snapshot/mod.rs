//! A machine's state as named, versioned data, and the two files that hold it.

mod format;
mod lineage;
mod memory_file;
mod merge;
mod saved;
mod state;
mod target;
#[cfg(test)]
mod tests;
mod version_1;
mod writer;

#[cfg(feature = "fuzzing")]
pub use format::exercise;
pub use lineage::Lineage;
pub use memory_file::Pages;
pub use saved::Snapshot;
pub use state::State;
pub use writer::{Contents, Files};
pub use {format::encode, memory_file::WRITE};
