//! Turns the rules into a program for seccomp.
//!
//! The kernel translates each new filter, and runs it once for every call that exists. With the
//! lists that seccompiler would make, that is over a third of a restore, so this is a short search.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::num::TryFromIntError;

use libc::{
    BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, seccomp_data,
};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP};
use seccompiler::{BpfProgram, sock_filter};
use syscalls::Sysno;

use super::rules::{self, Rule};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// What becomes of a call.
#[derive(PartialEq)]
enum Verdict {
    Always(u32),
    /// It is allowed if one of these holds.
    If(Vec<Condition>),
}

/// That an argument equals the operand (`BPF_JEQ`), or has none of its bits (`BPF_JSET`).
#[derive(PartialEq)]
struct Condition {
    argument: u8,
    comparison: u32,
    operand: u32,
}

/// Fails only if an operand does not fit in 32 bits.
pub fn compile(rules: impl Iterator<Item = Rule>) -> Result<BpfProgram, TryFromIntError> {
    // Each range of numbers lasts until the next starts.
    let mut ranges = vec![(0, Verdict::Always(SECCOMP_RET_TRAP))];
    for (call, verdict) in verdicts(rules)? {
        let call = call.cast_unsigned();
        ranges.pop_if(|(start, _)| *start == call);
        ranges.extend([
            (call, verdict),
            (call + 1, Verdict::Always(SECCOMP_RET_TRAP)),
        ]);
    }
    ranges.dedup_by(|(_, later), (_, earlier)| later == earlier);

    let mut program = vec![
        load(offset_of!(seccomp_data, arch))?,
        jump(BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0),
        finish(SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr))?,
    ];
    search(&ranges, Sysno::last().id().cast_unsigned(), &mut program)?;
    Ok(program)
}

/// By number, for all calls that do not simply trap.
fn verdicts(
    allowed: impl Iterator<Item = Rule>,
) -> Result<BTreeMap<i32, Verdict>, TryFromIntError> {
    let mut verdicts = BTreeMap::new();
    for rule in allowed {
        let (call, argument, comparison, operand) = match rule {
            Rule::Any(call) => {
                verdicts.insert(call.id(), Verdict::Always(SECCOMP_RET_ALLOW));
                continue;
            }
            Rule::With(call, index, value) => (call, index, BPF_JEQ, value.cast_unsigned()),
            Rule::Without(call, index, bits) => (call, index, BPF_JSET, bits.cast_unsigned()),
            Rule::OnSelf(call) => (call, 0, BPF_JEQ, std::process::id()),
            Rule::Ioctl(request) => (Sysno::ioctl, 1, BPF_JEQ, request().try_into()?),
        };
        if let Verdict::If(conditions) = verdicts.entry(call.id()).or_insert(Verdict::If(vec![])) {
            let condition = Condition {
                argument,
                comparison,
                operand,
            };
            // A caller may name a role any number of times.
            if !conditions.contains(&condition) {
                conditions.push(condition);
            }
        }
    }
    for (call, errno) in rules::REFUSED_QUIETLY {
        let refusal = Verdict::Always(SECCOMP_RET_ERRNO | errno.cast_unsigned());
        verdicts.entry(call.id()).or_insert(refusal);
    }
    Ok(verdicts)
}

/// Halves the numbers up to `end`, not the ranges, so that the wide ones take few steps.
fn search(
    ranges: &[(u32, Verdict)],
    end: u32,
    program: &mut BpfProgram,
) -> Result<(), TryFromIntError> {
    if let [(_, verdict)] = ranges {
        return decide(verdict, program);
    }
    let middle = ranges[0].0.midpoint(end);
    let split = ranges.partition_point(|(start, _)| *start <= middle);
    let (lower, upper) = ranges.split_at(split.clamp(1, ranges.len() - 1));
    let boundary = upper[0].0;
    let fork = program.len();
    program.push(jump(BPF_JGE, boundary, 0, 0));
    search(lower, boundary, program)?;
    let distance = program.len() - fork - 1;
    match u8::try_from(distance) {
        Ok(near) => program[fork].jt = near,
        // Only a jump without a condition goes further.
        Err(_) => {
            program[fork].jf = 1;
            program.insert(fork + 1, jump(BPF_JA, distance.try_into()?, 0, 0));
        }
    }
    search(upper, end, program)
}

fn decide(verdict: &Verdict, program: &mut BpfProgram) -> Result<(), TryFromIntError> {
    let conditions = match verdict {
        &Verdict::Always(action) => {
            program.push(finish(action));
            return Ok(());
        }
        Verdict::If(conditions) => conditions,
    };
    let mut loaded = None;
    for condition in conditions {
        if loaded.replace(condition.argument) != Some(condition.argument) {
            // The kernel reads only the low half of each of these arguments.
            let offset = offset_of!(seccomp_data, args) + 8 * usize::from(condition.argument);
            program.push(load(offset)?);
        }
        let (if_true, if_false) = match condition.comparison {
            BPF_JEQ => (0, 1),
            _ => (1, 0),
        };
        let test = jump(condition.comparison, condition.operand, if_true, if_false);
        program.extend([test, finish(SECCOMP_RET_ALLOW)]);
    }
    program.push(finish(SECCOMP_RET_TRAP));
    Ok(())
}

fn load(offset: usize) -> Result<sock_filter, TryFromIntError> {
    let offset = offset.try_into()?;
    Ok(instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0))
}

/// The last two say how many instructions it skips.
fn jump(comparison: u32, operand: u32, if_true: u8, if_false: u8) -> sock_filter {
    instruction(BPF_JMP | comparison, operand, if_true, if_false)
}

fn finish(action: u32) -> sock_filter {
    instruction(BPF_RET, action, 0, 0)
}

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    #[expect(clippy::cast_possible_truncation, reason = "a code is one byte")]
    let code = code as u16;
    sock_filter { code, jt, jf, k }
}

#[cfg(test)]
mod tests;
