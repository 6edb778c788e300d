//! Turns the rules into a program for seccomp.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, sock_filter,
};
use syscalls::Sysno;

use super::Role;
use super::rules::{self, Rule};

pub fn compile(roles: &[Role]) -> Result<BpfProgram, BackendError> {
    let lists = roles.iter().flat_map(|&role| rules::of(role));
    let mut calls = BTreeMap::<i64, Vec<SeccompRule>>::new();
    let mut unconditional = Vec::new();
    for &rule in lists.chain([&rules::EVERY_THREAD]).copied().flatten() {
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

    let mut program: BpfProgram = (rules::REFUSED_QUIETLY.iter().copied())
        .filter(|(call, _)| !calls.contains_key(&call.id().into()))
        .flat_map(|(call, errno)| refusal(call, errno))
        .collect();
    let (otherwise, allow) = (SeccompAction::Trap, SeccompAction::Allow);
    let filter = SeccompFilter::new(calls, otherwise, allow, TargetArch::x86_64)?;
    program.extend(BpfProgram::try_from(filter)?);
    Ok(program)
}

/// Makes `call` fail with `errno`. A filter of seccompiler's has no room for this third outcome.
fn refusal(call: Sysno, errno: i32) -> [sock_filter; 3] {
    #[expect(clippy::cast_possible_truncation, reason = "opcodes have 16 bits")]
    let instruction = |code: u32, k, jf| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let outcome = SeccompAction::Errno(errno.cast_unsigned());
    [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, call.id().cast_unsigned(), 1),
        instruction(BPF_RET | BPF_K, outcome.into(), 0),
    ]
}
