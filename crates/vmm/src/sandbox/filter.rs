//! Turns the rules into a program for seccomp.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, sock_filter,
};
use syscalls::Sysno;

use super::Role;
use super::rules::{self, Rule};

/// By its number, the rules of which one must hold for a call to be allowed, if it has any.
type Calls = BTreeMap<i64, Vec<SeccompRule>>;

const FEW: usize = 4;

pub fn compile(roles: &[Role]) -> Result<BpfProgram, BackendError> {
    let mut calls = Calls::new();
    let mut unconditional = Vec::new();
    for rule in rules::of(roles) {
        let unsigned = |value: i32| u64::from(value.cast_unsigned());
        let (call, index, comparison, value) = match rule {
            Rule::Any(call) => {
                unconditional.push((call.id().into(), Vec::new()));
                continue;
            }
            Rule::With(call, index, value) => (call, index, Eq, unsigned(value)),
            Rule::Without(call, index, bits) => (call, index, MaskedEq(unsigned(bits)), 0),
            Rule::OnSelf(call) => (call, 0, Eq, std::process::id().into()),
            Rule::Ioctl(request) => (Sysno::ioctl, 1, Eq, request()),
        };
        // The kernel reads only the low half of each of these arguments.
        let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value)?;
        let alternatives = calls.entry(call.id().into()).or_default();
        alternatives.push(SeccompRule::new(vec![condition])?);
    }
    calls.extend(unconditional);

    let refused = (rules::REFUSED_QUIETLY.iter())
        .map(|&(call, errno)| (call.id().into(), errno))
        .filter(|(call, _)| !calls.contains_key(call))
        .collect();
    let load_number = instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0);
    Ok([vec![load_number], search(calls, refused)?].concat())
}

/// Halves the calls until few are left for seccompiler, which tries them one by one. The kernel
/// runs a new filter once for each call that exists, so a long list would slow every start.
fn search(mut allowed: Calls, mut refused: BTreeMap<i64, i32>) -> Result<BpfProgram, BackendError> {
    if allowed.len() > FEW
        && let Some(&middle) = allowed.keys().nth(allowed.len() / 2)
    {
        let upper = search(allowed.split_off(&middle), refused.split_off(&middle))?;
        let lower = search(allowed, refused)?;
        let if_upper = instruction(BPF_JMP | BPF_JGE | BPF_K, middle, 1);
        let skip_lower = instruction(BPF_JMP | BPF_JA, lower.len() as i64, 0);
        return Ok([vec![if_upper, skip_lower], lower, upper].concat());
    }
    // A filter of seccompiler's has no room for this third outcome.
    let refusals = refused.into_iter().flat_map(|(call, errno)| {
        let outcome = u32::from(SeccompAction::Errno(errno.cast_unsigned()));
        [
            instruction(BPF_JMP | BPF_JEQ | BPF_K, call, 1),
            instruction(BPF_RET | BPF_K, outcome.into(), 0),
        ]
    });
    let (otherwise, allow) = (SeccompAction::Trap, SeccompAction::Allow);
    let filter = SeccompFilter::new(allowed, otherwise, allow, TargetArch::x86_64)?;
    Ok(refusals.chain(BpfProgram::try_from(filter)?).collect())
}

#[expect(clippy::cast_possible_truncation, reason = "all values fit")]
fn instruction(code: u32, operand: i64, skipped_if_false: u8) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: skipped_if_false,
        k: operand as u32,
    }
}

#[cfg(test)]
mod tests;
