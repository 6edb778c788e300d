//! What depends on the kind of processor.

pub mod x86;
