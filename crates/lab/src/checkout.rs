//! Where the project's patches and configurations are.

use std::path::Path;

/// The checkout that this crate was built from.
pub fn checkout() -> &'static Path {
    let mut ancestors = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    ancestors.nth(2).expect("this crate is crates/lab")
}
