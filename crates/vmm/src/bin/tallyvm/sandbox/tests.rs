//! Each call is made in a process of its own, once under a filter and once without.

use std::os::fd::AsRawFd;
use std::process::{Command, Output};
use std::{env, fs, io, thread};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::net::{AddressFamily, SocketType};
use tallyvm::sandbox::{Role, confine};

use super::*;

const CASE: &str = "TALLYVM_TEST_SANDBOX_CASE";
const MAIN_THREAD: &[Role] = &[Role::Owner, Role::Runner, Role::Files, Role::Server];

/// Roles, a harmless call that they lack, and how the report names it.
type Case = (&'static [Role], fn(), &'static str);

const FORBIDDEN: &[Case] = &[
    (&[Role::Vcpu], count_waiting_bytes, ", 0x541b, "),
    (MAIN_THREAD, count_waiting_bytes, "call 16, ioctl("),
    (&[Role::Vcpu], || socket(AddressFamily::UNIX), "socket(0x1"),
    (&[Role::Agent], || socket(AddressFamily::UNIX), "socket(0x1"),
    (&[Role::Vsock], || socket(AddressFamily::INET), "socket(0x2"),
    (&[Role::Block], map_code, "mmap(0x0, 0x1000, 0x5)"),
    (MAIN_THREAD, fork, "clone("),
    (MAIN_THREAD, execute_nothing, "execve("),
    (MAIN_THREAD, look_for_parent, "tgkill("),
];

fn count_waiting_bytes() {
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(io::stdout().as_raw_fd(), libc::FIONREAD, &mut 0) };
}

fn socket(family: AddressFamily) {
    _ = rustix::net::socket(family, SocketType::STREAM, None);
}

fn map_code() {
    let protection = ProtFlags::READ | ProtFlags::EXEC;
    // SAFETY: the kernel chooses the address.
    unsafe { mmap_anonymous(ptr::null_mut(), 4096, protection, MapFlags::PRIVATE) }.unwrap();
}

fn fork() {
    // SAFETY: the child does nothing but exit.
    unsafe {
        if libc::fork() == 0 {
            libc::_exit(0);
        }
    }
}

fn execute_nothing() {
    // SAFETY: the path and the list are terminated.
    unsafe { libc::execv(c"".as_ptr(), [ptr::null()].as_ptr()) };
}

fn look_for_parent() {
    let parent = env::var("TALLYVM_TEST_PARENT").unwrap().parse().unwrap();
    // SAFETY: no pointer is passed, and signal 0 is not sent.
    unsafe { libc::tgkill(parent, parent, 0) };
}

fn in_thread(work: impl FnOnce() + Send + 'static) {
    let thread = thread::Builder::new().name("suspect".into());
    thread.spawn(work).unwrap().join().unwrap();
}

/// Runs this test again, in a process of its own.
fn run_case(case: &str) -> Output {
    Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(CASE, case)
        .env("RUST_BACKTRACE", "1")
        .env("TALLYVM_TEST_PARENT", std::process::id().to_string())
        .output()
        .unwrap()
}

#[test]
fn a_forbidden_call_is_named_and_ends_the_process() {
    if let Ok(case) = env::var(CASE) {
        let (index, is_confined) = case.split_once(' ').unwrap();
        let (roles, call, _) = FORBIDDEN[index.parse::<usize>().unwrap()];
        let is_confined = is_confined.parse().unwrap();
        report_violations();
        return in_thread(move || {
            if is_confined {
                confine(roles).unwrap();
            }
            call();
        });
    }
    for (index, (_, _, words)) in FORBIDDEN.iter().enumerate() {
        let free = run_case(&format!("{index} false"));
        assert!(free.status.success(), "{words}: {free:?}");
        let confined = run_case(&format!("{index} true"));
        let report = String::from_utf8_lossy(&confined.stderr);
        assert_eq!(confined.status.code(), Some(148), "{words}: {confined:?}");
        assert!(
            report.starts_with("tallyvm: the sandbox stopped thread \"suspect\" at system call ")
                && report.contains(words),
            "{words}: {report}"
        );
    }
}

#[test]
fn files_and_threads_are_only_for_the_roles_that_need_them() {
    let status = || fs::read_to_string("/proc/thread-self/status");
    in_thread(move || {
        confine(&[Role::Owner, Role::Runner]).unwrap();
        let refusal = move || status().unwrap_err().kind();
        assert_eq!(refusal(), io::ErrorKind::PermissionDenied);
        assert_eq!(thread::spawn(refusal).join().unwrap(), refusal());
    });
    in_thread(move || {
        confine(&[Role::Files]).unwrap();
        assert!(status().unwrap().contains("NoNewPrivs:\t1\nSeccomp:\t2\n"));
        let refusal = thread::Builder::new().spawn(|| {}).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::PermissionDenied);
    });
}

#[test]
fn a_panic_with_a_backtrace_is_no_violation() {
    if env::var(CASE).is_ok() {
        return in_thread(|| {
            confine(&[Role::Balloon]).unwrap();
            std::panic::catch_unwind(|| panic!("on purpose")).unwrap_err();
        });
    }
    let output = run_case("panic");
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_thread_may_sleep_and_be_confined_again() {
    in_thread(|| {
        confine(&[Role::Files, Role::Runner]).unwrap();
        confine(&[Role::Runner, Role::Server]).unwrap();
        thread::sleep(std::time::Duration::from_millis(1));
        thread::spawn(|| ()).join().unwrap();
        let refusal = fs::File::open("/").unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::PermissionDenied);
    });
}
