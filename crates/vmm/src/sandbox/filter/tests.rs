//! Runs the filters on every call, which a real thread could not make.

#![allow(clippy::cast_possible_truncation)]

use libc::{BPF_ALU, BPF_AND, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_TRAP};

use super::*;

const X86_64: u32 = 0xc000_003e;
const I386: u32 = 0x4000_0003;
/// Marks the calls of the x32 ABI.
const X32: i32 = 1 << 30;

/// The verdict on a call that has `argument` for each of its own, and the steps that it took.
fn run(program: &[sock_filter], architecture: u32, call: i32, argument: u32) -> (u32, usize) {
    let (mut next, mut accumulator) = (0, 0);
    for steps in 1.. {
        let sock_filter { code, jt, jf, k } = program[next];
        let branch = |holds| usize::from(if holds { jt } else { jf });
        next += 1;
        match u32::from(code) {
            code if code == BPF_LD | BPF_W | BPF_ABS => {
                let header = [call.cast_unsigned(), architecture];
                accumulator = *header.get(k as usize / 4).unwrap_or(&argument);
            }
            code if code == BPF_ALU | BPF_AND => accumulator &= k,
            code if code == BPF_JMP | BPF_JA => next += k as usize,
            code if code == BPF_JMP | BPF_JEQ => next += branch(accumulator == k),
            code if code == BPF_JMP | BPF_JGE => next += branch(accumulator >= k),
            BPF_RET => return (k, steps),
            code => panic!("opcode {code:#x}"),
        }
    }
    unreachable!()
}

/// The rule's call, a value that it names, and whether it allows `argument`.
fn meaning(rule: Rule, argument: u32) -> (i32, u32, bool) {
    let exactly = |call: Sysno, value| (call.id(), value, argument == value);
    match rule {
        Rule::Any(call) => (call.id(), 0, true),
        Rule::With(call, _, value) => exactly(call, value as u32),
        Rule::Without(call, _, bits) => (call.id(), bits as u32, argument & bits as u32 == 0),
        Rule::OnSelf(call) => exactly(call, std::process::id()),
        Rule::Ioctl(request) => exactly(Sysno::ioctl, request() as u32),
    }
}

fn expected(roles: &[Role], call: i32, argument: u32) -> u32 {
    let mut meanings = rules::of(roles).map(|rule| meaning(rule, argument));
    let refusal = (rules::REFUSED_QUIETLY.iter()).find(|(refused, _)| refused.id() == call);
    let is_listed = rules::of(roles).any(|rule| meaning(rule, 0).0 == call);
    match refusal {
        _ if meanings.any(|(listed, _, allows)| listed == call && allows) => SECCOMP_RET_ALLOW,
        Some((_, errno)) if !is_listed => SECCOMP_RET_ERRNO | errno.cast_unsigned(),
        _ => SECCOMP_RET_TRAP,
    }
}

#[test]
fn a_filter_allows_just_what_its_rules_do_and_decides_in_few_steps() {
    use Role::*;
    let all = [
        Vcpu, Console, Block, Net, Agent, Vsock, Entropy, Balloon, Owner, Runner, Files, Server,
    ];
    let named = rules::of(&all).map(|rule| meaning(rule, 0).1);
    let arguments = std::collections::BTreeSet::from_iter(named.chain([u32::MAX]));
    for roles in all.chunks(1).chain([&all[..]]) {
        let (program, mut steps) = (compile(roles).unwrap(), 0);
        for call in 0..512 {
            for &argument in &arguments {
                let (verdict, _) = run(&program, X86_64, call, argument);
                let expected = expected(roles, call, argument);
                assert_eq!(verdict, expected, "{roles:?}: {call}({argument:#x})");
            }
            assert_ne!(run(&program, I386, call, 0).0, SECCOMP_RET_ALLOW);
            assert_eq!(run(&program, X86_64, X32 | call, 0).0, SECCOMP_RET_TRAP);
            steps += run(&program, X86_64, call, 0).1;
        }
        assert!(steps < 512 * 25, "{roles:?}: {steps}");
    }
}
