//! What each role may do.

use kvm_bindings::*;
use syscalls::Sysno::{self, *};
use vmm_sys_util::{ioctl_io_nr, ioctl_ior_nr, ioctl_iow_nr, ioctl_iowr_nr};

use super::Role;
use Rule::{Any, Ioctl, OnSelf, With, Without};

/// A system call that is allowed. The numbers after it are an argument's index and a value.
#[derive(Clone, Copy)]
pub enum Rule {
    /// With any arguments.
    Any(Sysno),
    /// If the argument has this value.
    With(Sysno, u8, i32),
    /// If the argument has none of these bits.
    Without(Sysno, u8, i32),
    /// If its first argument is this process.
    OnSelf(Sysno),
    /// `ioctl`, with this request.
    Ioctl(fn() -> u64),
}

ioctl_io_nr!(KVM_RUN, KVMIO, 0x80);
ioctl_ior_nr!(KVM_GET_REGS, KVMIO, 0x81, kvm_regs);
ioctl_iow_nr!(KVM_SIGNAL_MSI, KVMIO, 0xa5, kvm_msi);
ioctl_io_nr!(KVM_KVMCLOCK_CTRL, KVMIO, 0xad);
ioctl_iow_nr!(KVM_GET_DIRTY_LOG, KVMIO, 0x42, kvm_dirty_log);
ioctl_iowr_nr!(KVM_GET_IRQCHIP, KVMIO, 0x62, kvm_irqchip);
ioctl_ior_nr!(KVM_GET_CLOCK, KVMIO, 0x7c, kvm_clock_data);
ioctl_ior_nr!(KVM_GET_SREGS, KVMIO, 0x83, kvm_sregs);
ioctl_iowr_nr!(KVM_GET_MSRS, KVMIO, 0x88, kvm_msrs);
ioctl_ior_nr!(KVM_GET_LAPIC, KVMIO, 0x8e, kvm_lapic_state);
ioctl_ior_nr!(KVM_GET_MP_STATE, KVMIO, 0x98, kvm_mp_state);
ioctl_ior_nr!(KVM_GET_VCPU_EVENTS, KVMIO, 0x9f, kvm_vcpu_events);
ioctl_ior_nr!(KVM_GET_DEBUGREGS, KVMIO, 0xa1, kvm_debugregs);
ioctl_ior_nr!(KVM_GET_XSAVE, KVMIO, 0xa4, kvm_xsave);
ioctl_ior_nr!(KVM_GET_XCRS, KVMIO, 0xa6, kvm_xcrs);
ioctl_ior_nr!(KVM_GET_XSAVE2, KVMIO, 0xcf, kvm_xsave);
ioctl_iow_nr!(KVM_GET_ONE_REG, KVMIO, 0xab, kvm_one_reg);
ioctl_ior_nr!(KVM_GET_PIT2, KVMIO, 0x9f, kvm_pit_state2);
ioctl_iow_nr!(KVM_SET_REGS, KVMIO, 0x82, kvm_regs);
ioctl_iow_nr!(KVM_SET_MSRS, KVMIO, 0x89, kvm_msrs);
ioctl_iow_nr!(KVM_SET_GUEST_DEBUG, KVMIO, 0x9b, kvm_guest_debug);
ioctl_iow_nr!(KVM_SET_DEBUGREGS, KVMIO, 0xa2, kvm_debugregs);
ioctl_iow_nr!(KVM_ENABLE_CAP, KVMIO, 0xa3, kvm_enable_cap);
ioctl_iow_nr!(KVM_X86_SET_MSR_FILTER, KVMIO, 0xc6, kvm_msr_filter);

/// Unless a role allows them, these calls fail rather than raise `SIGSYS`.
pub const REFUSED_QUIETLY: &[(Sysno, i32)] = &[
    // A filter cannot see its flags. The C library falls back to `clone`.
    (clone3, libc::ENOSYS),
    // The C library blocks signals around it, so the process would end without a word.
    (clone, libc::EPERM),
    // The allocator reads settings from /proc and /sys, and does without.
    (openat, libc::EACCES),
    // A panic's backtrace looks for symbols, and does without.
    (getcwd, libc::EACCES),
    (readlink, libc::EACCES),
    (statx, libc::EACCES),
    (newfstatat, libc::EACCES),
];

const EVERY_THREAD: &[Rule] = &[
    Any(read),
    Any(write),
    Any(writev),
    Any(close),
    Any(poll),
    Any(ppoll),
    // Which of these rustix makes depends on features that any crate in a program can switch on.
    Any(epoll_wait),
    Any(epoll_pwait),
    Any(epoll_pwait2),
    Any(futex),
    Any(sched_yield),
    Any(clock_gettime),
    Any(clock_nanosleep),
    Any(nanosleep),
    Any(restart_syscall),
    // Debug builds check a descriptor before they close it.
    With(fcntl, 1, libc::F_GETFD),
    // The allocator, which also counts the CPUs.
    Any(brk),
    Without(mmap, 2, libc::PROT_EXEC),
    Without(mprotect, 2, libc::PROT_EXEC),
    Any(mremap),
    Any(munmap),
    Any(madvise),
    Any(sched_getaffinity),
    // Kicking vCPUs, and ending in any way.
    Any(getpid),
    Any(gettid),
    OnSelf(tgkill),
    Any(rt_sigaction),
    Any(rt_sigprocmask),
    Any(rt_sigreturn),
    Any(sigaltstack),
    Any(exit),
    Any(exit_group),
    // A thread that meets a fatal signal says who it is, and restores the terminal.
    With(prctl, 0, libc::PR_GET_NAME),
    Ioctl(|| libc::TCSETS),
    Ioctl(|| libc::TCSETS2),
];

/// A further filter can only narrow what the thread may do. With flags it could reach others.
const CONFINE_AGAIN: &[Rule] = &[
    With(prctl, 0, libc::PR_SET_NO_NEW_PRIVS),
    With(seccomp, 1, 0),
];

const VCPU: &[Rule] = &[
    Ioctl(KVM_RUN),
    Ioctl(KVM_GET_REGS),
    Ioctl(KVM_KVMCLOCK_CTRL),
    // Its state, for a snapshot.
    Ioctl(KVM_GET_SREGS),
    Ioctl(KVM_GET_MSRS),
    Ioctl(KVM_GET_LAPIC),
    Ioctl(KVM_GET_MP_STATE),
    Ioctl(KVM_GET_VCPU_EVENTS),
    Ioctl(KVM_GET_DEBUGREGS),
    Ioctl(KVM_GET_XSAVE),
    Ioctl(KVM_GET_XSAVE2),
    Ioctl(KVM_GET_XCRS),
    Ioctl(KVM_GET_ONE_REG),
    // Observing the guest.
    Ioctl(KVM_ENABLE_CAP),
    Ioctl(KVM_SET_GUEST_DEBUG),
    Ioctl(KVM_SET_DEBUGREGS),
    Ioctl(KVM_SET_MSRS),
    Ioctl(KVM_SET_REGS),
    Any(timer_create),
    Any(timer_settime),
    Any(timer_delete),
    // The guest's driver has chosen its features.
    Ioctl(|| libc::TUNSETOFFLOAD),
    // Clearing a kick.
    Any(rt_sigpending),
    Any(rt_sigtimedwait),
    // The console's output may be a socket.
    Any(sendto),
];

const BLOCK: &[Rule] = &[Any(preadv), Any(pwritev), Any(fdatasync)];

const NET: &[Rule] = &[Any(readv)];

const AGENT: &[Rule] = &[Any(epoll_ctl), Any(recvfrom), Any(sendto), Any(shutdown)];

const VSOCK: &[Rule] = &[With(socket, 0, libc::AF_UNIX), Any(connect)];

const ENTROPY: &[Rule] = &[Any(getrandom)];

const SHARE: &[Rule] = &[Any(sendmsg), Any(recvmsg)];

const FILE_SERVER: &[Rule] = &[Any(shutdown), Any(pidfd_send_signal), Any(waitid)];

const OWNER: &[Rule] = &[
    Ioctl(KVM_SIGNAL_MSI),
    // KVM's statistics.
    Any(pread64),
    // Taking the terminal.
    With(fcntl, 1, libc::F_DUPFD_CLOEXEC),
    Any(getpgrp),
    Ioctl(|| libc::TIOCGPGRP),
    Ioctl(|| libc::TCGETS),
    Ioctl(|| libc::TCGETS2),
    Ioctl(|| libc::TIOCGWINSZ),
    // What kind of file a standard stream is, and its mode.
    Any(fstat),
    With(fcntl, 1, libc::F_GETFL),
    // Giving another run the same input.
    With(lseek, 0, libc::STDIN_FILENO),
    // Syncing the drives at the end.
    Any(fdatasync),
    // The keys of hash tables.
    Any(getrandom),
];

/// The flags with which the C library makes a thread. Others would make a process.
const NEW_THREAD: i32 = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_CLEARTID;

const RUNNER: &[Rule] = &[
    With(clone, 0, NEW_THREAD),
    // musl's.
    With(clone, 0, NEW_THREAD | libc::CLONE_DETACHED),
    Any(rseq),
    Any(set_robust_list),
    With(prctl, 0, libc::PR_SET_NAME),
    // Calls to the agent.
    With(socketpair, 0, libc::AF_UNIX),
];

const COMMAND: &[Rule] = &[
    Any(recvfrom),
    Any(sendto),
    Any(shutdown),
    // The keys of hash tables.
    Any(getrandom),
];

const FILES: &[Rule] = &[
    Any(open),
    Any(openat),
    Any(statx),
    Any(fstat),
    Any(newfstatat),
    Any(fstatfs),
    Any(access),
    Any(faccessat),
    Any(faccessat2),
    Any(readlink),
    Any(readlinkat),
    Any(getcwd),
    Any(lseek),
    Any(pread64),
    Any(pwrite64),
    Any(ftruncate),
    Any(fsync),
    Any(fdatasync),
    Any(flock),
    // Putting a new file in the place of another, by way of a random name.
    Any(fchmod),
    Any(fchown),
    Any(getrandom),
    Any(linkat),
    Any(rename),
    Any(renameat),
    Any(unlink),
    Any(unlinkat),
    // Copying a directory back.
    Any(mkdirat),
    Any(symlinkat),
    With(fcntl, 1, libc::F_DUPFD_CLOEXEC),
    With(fcntl, 1, libc::F_GETFL),
    With(fcntl, 1, libc::F_SETFL),
];

const SNAPSHOTS: &[Rule] = &[
    Ioctl(KVM_GET_DIRTY_LOG),
    Ioctl(KVM_GET_IRQCHIP),
    Ioctl(KVM_GET_PIT2),
    Ioctl(KVM_GET_CLOCK),
    Any(fallocate),
];

const OBSERVER: &[Rule] = &[Ioctl(KVM_ENABLE_CAP), Ioctl(KVM_X86_SET_MSR_FILTER)];

const SERVER: &[Rule] = &[
    Any(accept4),
    Any(recvfrom),
    Any(sendto),
    Any(shutdown),
    Ioctl(|| libc::FIONBIO),
];

/// All that a thread with these roles may do.
pub fn of(roles: &[Role]) -> impl Iterator<Item = Rule> {
    let lists = roles.iter().flat_map(|&role| added_by(role));
    lists.chain([&EVERY_THREAD]).copied().flatten().copied()
}

/// The same, for a thread that is not the machine's own.
pub fn of_caller(roles: &[Role]) -> impl Iterator<Item = Rule> {
    of(roles).chain(CONFINE_AGAIN.iter().copied())
}

fn added_by(role: Role) -> &'static [&'static [Rule]] {
    match role {
        Role::Console | Role::Balloon => &[],
        Role::Vcpu => &[VCPU],
        Role::Block => &[BLOCK],
        Role::Net => &[NET],
        Role::Agent => &[AGENT],
        Role::Vsock => &[AGENT, SERVER, VSOCK],
        Role::Entropy => &[ENTROPY],
        Role::Share => &[SHARE],
        Role::FileServer => &[FILE_SERVER],
        Role::Owner => &[OWNER],
        Role::Runner => &[RUNNER, COMMAND],
        Role::Command => &[COMMAND],
        Role::Files => &[FILES],
        Role::Snapshots => &[FILES, SNAPSHOTS],
        Role::Server => &[SERVER],
        Role::Observer => &[OBSERVER],
    }
}
