//! Figures that others have published, for the report to show beside ours.

use crate::figure::Quantity;
use crate::mode::Mode;

pub const THESIS: &str = "the thesis";
/// The columns of its tables of whole workloads.
pub const THESIS_MODES: &[Mode] = &[Mode::BareMetal, Mode::Emulated, Mode::NmiPassthrough];
pub const RFC: &str = "the RFC";
pub const MAIL: &str = "the mail";

/// A table that others have published, with our names for its rows and columns.
#[derive(Debug)]
pub struct Published {
    /// The title of the table of ours that it stands beside.
    pub table: &'static str,
    /// Whose it is. The page's introduction says who they are.
    pub authors: &'static str,
    /// Where in their work it is, and how its columns became ours.
    pub source: &'static str,
    /// What its numbers count.
    pub quantity: Quantity,
    /// Its columns.
    pub modes: &'static [Mode],
    /// Each row's label, and its number in each column.
    pub rows: &'static [(&'static str, &'static [f64])],
}
