//! The `switchable` kernel's parameters, each of which takes one safety mechanism out.

use std::fs;

use crate::{Scenario, symptoms};

pub fn set(parameter: &str, value: usize) {
    let path = format!("/sys/module/lab_switches/parameters/{parameter}");
    fs::write(path, value.to_string()).unwrap();
}

pub fn without<T>(mechanism: &str, work: impl FnOnce() -> T) -> T {
    set(&format!("without_{mechanism}"), 1);
    let value = work();
    set(&format!("without_{mechanism}"), 0);
    value
}

/// Checks that the scenario passes with `mechanism`, and fails as expected without it.
pub fn assert_needs(mechanism: &str, (name, scenario): Scenario) {
    assert_eq!(scenario(), Ok(()), "{name}");
    let outcome = without(mechanism, scenario);
    println!("{name} without {mechanism}: {outcome:?}");
    let failure = outcome.expect_err(name);
    let expected = symptoms::without(mechanism);
    assert!(
        expected.iter().any(|words| failure.contains(words)),
        "{name} fails without {mechanism}, but not with {expected:?}: {failure}"
    );
}
