//! Turns a profile's addresses into the names of functions, and draws them.

mod collapse;
mod demangle;
mod processes;
mod stacks;
mod symbolizer;
mod symbols;

#[cfg(test)]
pub use processes::Processes;
pub use stacks::Stacks;
#[cfg(any(test, feature = "fuzzing"))]
pub use symbols::Symbols;
