//! Tells the agent's build script where this crate's source is.

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::metadata=directory={}", env!("CARGO_MANIFEST_DIR"));
}
