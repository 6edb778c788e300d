//! Runs the filters on every call, which a real thread could not make.

#![allow(clippy::cast_possible_truncation)]

use std::collections::BTreeSet;

use super::Role::*;
use super::*;

const ROLES: [Role; 13] = [
    Vcpu, Console, Block, Net, Agent, Vsock, Entropy, Balloon, Owner, Runner, Files, Snapshots,
    Server,
];
const X86_64: u32 = 0xc000_003e;
const I386: u32 = 0x4000_0003;
/// Marks the calls of the x32 ABI.
const X32: i32 = 1 << 30;

/// The low halves of those that rules look at.
type Arguments = [u32; 3];

/// The verdict on a call, and the steps that it took.
fn run(program: &[sock_filter], architecture: u32, call: i32, low: Arguments) -> (u32, usize) {
    let (mut next, mut accumulator) = (0, 0);
    for steps in 1.. {
        let sock_filter { code, jt, jf, k } = program[next];
        let branch = |holds| usize::from(if holds { jt } else { jf });
        next += 1;
        match u32::from(code) {
            code if code == BPF_LD | BPF_W | BPF_ABS => {
                accumulator = match k {
                    0 => call.cast_unsigned(),
                    4 => architecture,
                    16 | 24 | 32 => low[k as usize / 8 - 2],
                    _ => panic!("offset {k}"),
                }
            }
            code if code == BPF_JMP | BPF_JEQ => next += branch(accumulator == k),
            code if code == BPF_JMP | BPF_JGE => next += branch(accumulator >= k),
            code if code == BPF_JMP | BPF_JSET => next += branch(accumulator & k != 0),
            BPF_RET => return (k, steps),
            code => panic!("opcode {code:#x}"),
        }
    }
    unreachable!()
}

/// The rule's call, a value that it names, and whether it allows these arguments.
fn meaning(rule: Rule, arguments: Arguments) -> (i32, u32, bool) {
    let argument = |index: u8| arguments[usize::from(index)];
    let exactly = |call: Sysno, index, value| (call.id(), value, argument(index) == value);
    match rule {
        Rule::Any(call) => (call.id(), 0, true),
        Rule::With(call, index, value) => exactly(call, index, value as u32),
        Rule::Without(call, index, bits) => {
            (call.id(), bits as u32, argument(index) & bits as u32 == 0)
        }
        Rule::OnSelf(call) => exactly(call, 0, std::process::id()),
        Rule::Ioctl(request) => exactly(Sysno::ioctl, 1, request() as u32),
    }
}

fn expected(meanings: &[(i32, u32, bool)], call: i32) -> u32 {
    let own = || meanings.iter().filter(|(listed, ..)| *listed == call);
    let refusal = (rules::REFUSED_QUIETLY.iter()).find(|(refused, _)| refused.id() == call);
    match refusal {
        _ if own().any(|(.., allows)| *allows) => SECCOMP_RET_ALLOW,
        Some((_, errno)) if own().count() == 0 => SECCOMP_RET_ERRNO | errno.cast_unsigned(),
        _ => SECCOMP_RET_TRAP,
    }
}

#[test]
fn a_filter_allows_just_what_its_rules_do_and_decides_in_few_steps() {
    let named = rules::of(&ROLES).map(|rule| meaning(rule, [0; 3]).1);
    let values = BTreeSet::from_iter(named.chain([u32::MAX]));
    let in_each_place = |it| [[it, !0, !0], [!0, it, !0], [!0, !0, it]];
    for roles in ROLES.chunks(1).chain([&ROLES[..]]) {
        let (program, mut steps) = (compile(roles).unwrap(), 0);
        for arguments in values.iter().copied().flat_map(in_each_place) {
            let meanings = Vec::from_iter(rules::of(roles).map(|rule| meaning(rule, arguments)));
            for call in 0..512 {
                let (verdict, _) = run(&program, X86_64, call, arguments);
                let expected = expected(&meanings, call);
                assert_eq!(verdict, expected, "{roles:?}: {call}({arguments:x?})");
            }
        }
        for call in 0..512 {
            let verdict = |architecture, call| run(&program, architecture, call, [0; 3]).0;
            assert_eq!(verdict(I386, call), SECCOMP_RET_KILL_PROCESS);
            assert_eq!(verdict(X86_64, X32 | call), SECCOMP_RET_TRAP);
            assert_eq!(verdict(X86_64, !call), SECCOMP_RET_TRAP);
            steps += run(&program, X86_64, call, [0; 3]).1;
        }
        assert!(steps < 512 * 11, "{roles:?}: {steps}");
    }
}

#[test]
fn no_set_of_roles_needs_too_long_a_jump() {
    for set in 0..1 << ROLES.len() {
        let members = (0..ROLES.len()).filter(|bit| set >> bit & 1 == 1);
        let roles = Vec::from_iter(members.map(|bit| ROLES[bit]));
        assert!(compile(&roles).is_ok(), "{roles:?}");
    }
}
