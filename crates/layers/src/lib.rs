//! Finds imports that form a cycle or run against the layers. The rules are in `tests/workspace.rs`.
//!
//! The checks read the source without compiling it, so they see paths but not types: a method call
//! is not traced to the file that holds its `impl`.

mod cycles;
mod load;
mod module;
mod order;
mod packages;
mod resolve;
mod scan;

pub use cycles::cycles;
pub use load::load;
pub use module::Crate;
pub use order::{misplaced_impls, upward_imports};
pub use packages::{Package, packages};
