//! Host files that are written: they appear whole or not at all.

mod file;
mod replacement;
mod route;
mod target;
#[cfg(test)]
mod tests;
mod writer;

pub use file::OutputFile;
pub use replacement::{Published, Replacement};
pub use route::Route;
pub use target::{FileId, Target};
pub use writer::{Writer, overwrite};
