//! Joins the samples' windows into a trace, with a gap wherever the join is not certain.
//!
//! A window is the list of branches that the LBR held at one sample.

mod cut;
pub mod kernel;
mod piece;
#[cfg(test)]
mod tests;
pub mod user;

pub use cut::cut;
