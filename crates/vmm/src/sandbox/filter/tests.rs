//! Holds the filters to seccompiler's for the same rules, on every call, on this machine's kernel.

#![allow(clippy::cast_possible_truncation)]

use std::collections::BTreeSet;
use std::{io, thread};

use seccompiler::{
    SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use super::*;
use crate::sandbox::Role::{self, *};

const ROLES: [Role; 14] = [
    Vcpu, Console, Block, Net, Agent, Vsock, Entropy, Balloon, Owner, Runner, Files, Snapshots,
    Server, Command,
];
const I386: u32 = 0x4000_0003;
/// Marks the calls of the x32 ABI.
const X32: i32 = 1 << 30;
/// `uretprobe` and `uprobe`, which Linux does not show to filters.
const UNFILTERED: [i32; 2] = [335, 336];

/// As its sixth argument, this marks a call that is only made for its verdict.
const TRIAL: u32 = 0x7a11_7a11;
// Verdicts, as error numbers that no call gives.
const ALLOWED: u32 = 1000;
const TRAPPED: u32 = 1001;

/// The low halves of those that rules look at.
type Arguments = [u32; 3];

/// The kernel's verdict on each call. None is carried out.
fn verdicts_of(filter: &[sock_filter], calls: &[(i32, Arguments)]) -> Vec<u32> {
    // An error outranks a permission, and of two errors the later filter's is given.
    let only_trials = [
        load(offset_of!(seccomp_data, args) + 5 * 8).unwrap(),
        jump(BPF_JEQ, TRIAL, 1, 0),
        finish(SECCOMP_RET_ALLOW),
    ];
    let stop_all = [&only_trials[..], &[finish(SECCOMP_RET_ERRNO | ALLOWED)]].concat();
    let mut filter = [&only_trials, filter].concat();
    for instruction in &mut filter {
        if *instruction == finish(SECCOMP_RET_TRAP) {
            *instruction = finish(SECCOMP_RET_ERRNO | TRAPPED);
        }
    }
    let try_call = |&(call, arguments): &(i32, Arguments)| {
        let [first, second, third] = arguments.map(u64::from);
        let trial = u64::from(TRIAL);
        // SAFETY: the first filter keeps the call from being carried out.
        let result = unsafe { libc::syscall(call.into(), first, second, third, 0, 0, trial) };
        assert_eq!(result, -1);
        io::Error::last_os_error().raw_os_error().unwrap() as u32
    };
    thread::scope(|scope| {
        let filtered = scope.spawn(|| {
            seccompiler::apply_filter(&stop_all).unwrap();
            seccompiler::apply_filter(&filter).unwrap();
            calls.iter().map(try_call).collect()
        });
        filtered.join().unwrap()
    })
}

/// The rule's call, and its argument's index, comparison and value if it has one.
fn meaning(rule: Rule) -> (Sysno, Option<(u8, SeccompCmpOp, u64)>) {
    let equals = |index, value| Some((index, SeccompCmpOp::Eq, value));
    match rule {
        Rule::Any(call) => (call, None),
        Rule::With(call, index, value) => (call, equals(index, value as u64)),
        Rule::Without(call, index, bits) => {
            (call, Some((index, SeccompCmpOp::MaskedEq(bits as u64), 0)))
        }
        Rule::OnSelf(call) => (call, equals(0, std::process::id().into())),
        Rule::Ioctl(request) => (Sysno::ioctl, equals(1, request())),
    }
}

fn seccompilers(rules: &[Rule]) -> BpfProgram {
    let mut calls = BTreeMap::<i64, Vec<SeccompRule>>::new();
    for (call, condition) in rules.iter().copied().map(meaning) {
        // No bit of an empty mask is ever set.
        let (index, comparison, value) = condition.unwrap_or((0, SeccompCmpOp::MaskedEq(0), 0));
        let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value);
        let rule = SeccompRule::new(vec![condition.unwrap()]).unwrap();
        calls.entry(call.id().into()).or_default().push(rule);
    }
    let otherwise = SeccompAction::Trap;
    let allow = SeccompAction::Allow;
    let filter = SeccompFilter::new(calls, otherwise, allow, TargetArch::x86_64);
    filter.unwrap().try_into().unwrap()
}

fn assert_agrees_with_seccompiler(rules: &[Rule]) {
    let conditions = rules.iter().filter_map(|&rule| meaning(rule).1);
    let named = conditions.map(|(.., value)| value as u32);
    let values = BTreeSet::from_iter(named.chain([libc::PROT_READ as u32, u32::MAX]));
    let mut calls = Vec::new();
    for call in (0..512).filter(|call| !UNFILTERED.contains(call)) {
        calls.extend([X32 | call, !call].map(|other| (other, [0; 3])));
        for &it in &values {
            let in_each_place = [[it, !0, !0], [!0, it, !0], [!0, !0, it]];
            calls.extend(in_each_place.map(|arguments| (call, arguments)));
        }
    }
    // A tracer's way to skip a call.
    calls.retain(|&(call, _)| call != -1);

    let ours = verdicts_of(&compile(rules.iter().copied()).unwrap(), &calls);
    let theirs = verdicts_of(&seccompilers(rules), &calls);
    assert!(theirs.contains(&ALLOWED) && theirs.contains(&TRAPPED));
    for ((ours, mut expected), (call, arguments)) in ours.into_iter().zip(theirs).zip(calls) {
        // seccompiler has only one verdict for all that it does not allow.
        let quiet = rules::REFUSED_QUIETLY.iter().find(|it| it.0.id() == call);
        if let Some((_, errno)) = quiet
            && rules.iter().all(|&rule| meaning(rule).0.id() != call)
        {
            expected = errno.cast_unsigned();
        }
        assert_eq!(ours, expected, "{call}({arguments:x?})");
    }
}

#[test]
fn the_kernel_gives_each_roles_filter_the_verdicts_of_seccompilers() {
    for roles in ROLES.chunks(1).chain([&ROLES[..]]) {
        println!("{roles:?}");
        assert_agrees_with_seccompiler(&Vec::from_iter(rules::of_caller(roles)));
    }
}

#[test]
fn a_filter_may_need_long_jumps() {
    let requests = (0..200).map(|request| Rule::With(Sysno::ioctl, 1, request));
    let rules = Vec::from_iter(rules::of(&ROLES).chain(requests));
    let is_long_jump = |it: &sock_filter| u32::from(it.code) == BPF_JMP | BPF_JA;
    let filter = compile(rules.iter().copied()).unwrap();
    assert!(filter.iter().any(is_long_jump));
    assert_agrees_with_seccompiler(&rules);
}

/// The verdict on a call whose arguments are zero, and the steps that it took.
fn interpret(program: &[sock_filter], architecture: u32, call: i32) -> (u32, usize) {
    let mut next = 0;
    let mut accumulator = 0;
    for steps in 1.. {
        let sock_filter { code, jt, jf, k } = program[next];
        let branch = |holds| usize::from(if holds { jt } else { jf });
        next += 1;
        match u32::from(code) {
            code if code == BPF_LD | BPF_W | BPF_ABS => {
                accumulator = match k {
                    0 => call.cast_unsigned(),
                    4 => architecture,
                    _ => 0,
                }
            }
            code if code == BPF_JMP | BPF_JA => next += k as usize,
            code if code == BPF_JMP | BPF_JEQ => next += branch(accumulator == k),
            code if code == BPF_JMP | BPF_JGE => next += branch(accumulator >= k),
            code if code == BPF_JMP | BPF_JSET => next += branch(accumulator & k != 0),
            BPF_RET => return (k, steps),
            code => panic!("opcode {code:#x}"),
        }
    }
    unreachable!()
}

#[test]
fn a_filter_decides_in_few_steps_and_kills_for_another_architecture() {
    for roles in ROLES.chunks(1).chain([&ROLES[..]]) {
        let program = compile(rules::of(roles)).unwrap();
        let mut steps = 0;
        for call in 0..512 {
            assert_eq!(interpret(&program, I386, call).0, SECCOMP_RET_KILL_PROCESS);
            steps += interpret(&program, AUDIT_ARCH_X86_64, call).1;
        }
        assert!(steps < 512 * 11, "{roles:?}: {steps}");
    }
}
