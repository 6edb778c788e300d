//! Installs a filter on the calling thread.

use std::io;

use super::filter;
use super::role::Role;
use super::rules::{self, Rule};
use crate::error::{Error, Result};

/// Limits the calling thread, and those that it starts, to what `roles` need. It also gives up
/// gaining privileges. Neither can be undone, and no role can start a machine.
///
/// A thread may be confined again. It then keeps only what both sets of roles allow.
pub fn confine(roles: &[Role]) -> Result<()> {
    apply(rules::of_caller(roles))
}

/// As [`confine`], for a thread that has no reason to add another filter.
pub(crate) fn confine_machine_thread(roles: &[Role]) -> Result<()> {
    apply(rules::of(roles))
}

fn apply(rules: impl Iterator<Item = Rule>) -> Result<()> {
    let program = filter::compile(rules).map_err(|e| Error::Sandbox(io::Error::other(e)))?;
    seccompiler::apply_filter(&program).map_err(|error| {
        Error::Sandbox(match error {
            seccompiler::Error::Prctl(cause) | seccompiler::Error::Seccomp(cause) => cause,
            other => io::Error::other(other),
        })
    })
}
