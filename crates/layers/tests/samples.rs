//! The checks themselves, on small crates.

use std::io::ErrorKind;
use std::path::Path;

use tallyvm_layers::{Crate, cycles, load, misplaced_impls, upward_imports};

/// The first file is the crate's root.
fn parse(files: &[(&str, &str)]) -> Crate {
    let read = |path: &Path| match files.iter().find(|(name, _)| Path::new(name) == path) {
        Some((_, text)) => Ok(text.to_string()),
        None => Err(ErrorKind::NotFound.into()),
    };
    load(files[0].0.as_ref(), &read).unwrap()
}

/// A crate in which `high.rs` uses `low.rs`, and `low.rs` has this code.
fn with_low(code: &str) -> Crate {
    let high = "pub struct High(crate::low::Low); pub const TOP: u8 = 1; pub fn run() {}";
    parse(&[
        (
            "lib.rs",
            "mod high; mod low; pub use high::{High as Renamed, *};",
        ),
        ("high.rs", high),
        ("low.rs", &format!("pub struct Low; {code}")),
    ])
}

const LAYERS: &[&str] = &["high", "low"];

#[test]
fn a_cycle_is_reported_with_its_files_and_imports() {
    let expected = "import cycle:
  high.rs uses low.rs: crate::low::Low
  low.rs uses high.rs: crate::high::High";
    assert_eq!(cycles(&with_low("use crate::high::High;")), [expected]);
}

#[test]
fn an_import_is_found_however_it_is_written() {
    for code in [
        "use crate::Renamed;",
        "use crate::TOP;",
        "use super::*; fn f(_: High) {}",
        "use crate::high::{self as other}; fn f() { other::run() }",
        "fn f() { use crate::high::run; }",
        "fn f() -> Vec<super::high::High> {}",
        "fn f() { vec![0..crate::high::TOP]; }",
        "use crate::*; fn f() { format!(\"{TOP:x}\"); }",
        "use crate::*; fn f() { let run = run(); }",
        "macro_rules! m { () => { $crate::high::run() } }",
        "mod inner { use super::super::high::High; }",
        "#[cfg(any(test, fuzzing))] use crate::High;",
    ] {
        let source = with_low(code);
        assert_eq!(cycles(&source).len(), 1, "{code}");
        assert!(!upward_imports(&source, LAYERS).is_empty(), "{code}");
    }
}

#[test]
fn tests_variables_and_other_crates_are_not_imports() {
    for code in [
        "#[cfg(test)] mod tests { use crate::High; }",
        "#[cfg(test)] mod in_another_file;",
        "use crate::*; fn f(run: u8) -> u8 { run }",
        "use crate::*; fn f() { vec![x.run(), S { run: 1 }]; }",
        "use crate::*; use other::High; fn f(_: High) {}",
    ] {
        let source = with_low(code);
        assert!(cycles(&source).is_empty(), "{code}");
        assert!(upward_imports(&source, LAYERS).is_empty(), "{code}");
    }
}

#[test]
fn a_parent_may_reexport_its_child_but_not_use_it_in_turn() {
    let with_parent = |code: &str| {
        let parent = format!("mod child; pub use child::Child; pub struct Shared; {code}");
        cycles(&parse(&[
            ("lib.rs", "mod parent;"),
            ("parent/mod.rs", &parent),
            ("parent/child.rs", "pub struct Child(super::Shared);"),
        ]))
    };
    assert!(with_parent("").is_empty());
    assert_eq!(with_parent("fn f(_: Child) {}").len(), 1);
}

#[test]
fn a_long_cycle_is_reported_once() {
    let source = parse(&[
        ("lib.rs", "mod a; mod b; #[path = \"elsewhere.rs\"] mod c;"),
        ("a.rs", "pub fn f() { crate::b::f() }"),
        ("b.rs", "pub fn f() { crate::c::GENERATED }"),
        ("elsewhere.rs", "use crate::a::f; define!(GENERATED);"),
    ]);
    assert_eq!(cycles(&source).len(), 1);
}

#[test]
fn an_upward_reexport_is_reported() {
    let problems = upward_imports(&with_low("pub use crate::High;"), LAYERS);
    assert_eq!(
        problems,
        ["low.rs uses crate::High, but `high` is above `low`"]
    );
}

#[test]
fn an_unlisted_module_is_reported() {
    let problems = upward_imports(&with_low(""), &["high"]);
    assert_eq!(problems, ["the module `low` is not in the list of layers"]);
}

#[test]
fn an_impl_outside_its_layer_is_reported() {
    let source = with_low("impl crate::High {} impl Low {}");
    assert_eq!(misplaced_impls(&source, "High", "high").len(), 1);
    assert!(misplaced_impls(&source, "Low", "low").is_empty());
}
