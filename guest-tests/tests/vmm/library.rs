//! The library is a good guest in its caller's process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs, io, thread};

use tallyvm::{Command, Config, ConfigBuilder, Error, Exit, Snapshot, Vm};
use tallyvm_guest_tests::{Host, on_host};

use crate::intel;

/// A small guest with BusyBox's `sh`, in which its other tools are commands too.
pub fn shell_guest() -> ConfigBuilder {
    let config = Config::builder(env::var_os("TALLYVM_KERNEL").unwrap());
    config.memory_mib(96).program("sh")
}

pub fn start(config: ConfigBuilder) -> Vm {
    Vm::builder(&config.build().unwrap()).start().unwrap()
}

pub fn script(text: &str) -> Command {
    Command::new("sh").args(["-c", text])
}

/// What a script that succeeds prints.
#[track_caller]
pub fn ask(vm: &Vm, text: &str) -> String {
    let output = vm.run(&script(text)).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}: {stderr}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn snapshot_of(vm: &Vm) -> Snapshot {
    vm.snapshot("state", "memory").unwrap();
    Snapshot::open("state", "memory").unwrap()
}

pub fn status_field(thread: impl std::fmt::Display, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    value.unwrap().trim().into()
}

/// Descriptors, mappings that a VM makes, and what becomes of each signal.
fn holdings() -> (usize, usize, [String; 3]) {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let is_a_vms = |line: &&str| line.contains("kvm") || line.ends_with(" 98304 kB");
    // The C library takes a signal of its own with the first thread, which has long been made.
    let signals = ["SigCgt:", "SigIgn:", "SigBlk:"].map(|name| status_field("thread-self", name));
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
    (descriptors, maps.lines().filter(is_a_vms).count(), signals)
}

fn assert_leaves_nothing(work: impl FnOnce()) {
    let before = holdings();
    let threads = status_field("self", "Threads:");
    work();
    assert_eq!(holdings(), before);
    // A thread is still counted for a moment after it has been joined.
    while status_field("self", "Threads:") != threads {
        thread::yield_now();
    }
}

/// Counts the bytes in use. The C library's own figure has its caches in it.
struct Heap(AtomicUsize);

#[global_allocator]
static HEAP: Heap = Heap(AtomicUsize::new(0));

// SAFETY: each call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn vms_that_run_stop_hang_or_fail_to_start_leave_nothing_behind() {
    // An input that stays open and silent must not keep a thread waiting.
    let work = |silent: &io::PipeReader| {
        let config = shell_guest().cpus(3).build().unwrap();
        let builder = || Vm::builder(&config).console_input(silent.try_clone().unwrap());
        drop(builder().start().unwrap());

        let vm = builder().start().unwrap();
        let mut output = Vec::new();
        let ran = vm.stream(
            &script("nproc"),
            Some(silent.as_fd()),
            &mut output,
            io::sink(),
        );
        assert!(ran.unwrap().status.success() && output == b"3\n");
        assert!(vm.vcpus()[2].statistics().read().unwrap().exits > 0);
        assert_eq!(vm.wait_timeout(Duration::from_millis(1)).unwrap(), None);
        let sleeping = vm.spawn(&script("sleep 1000")).unwrap();
        drop(vm);
        let stopped = sleeping.wait().unwrap_err();
        assert!(
            matches!(
                stopped,
                Error::Ended {
                    exit: Exit::Stopped,
                    ..
                }
            ),
            "{stopped}"
        );

        // This kernel spins for ever after its panic.
        let hanging = shell_guest()
            .cmdline("rdinit=/absent panic=0")
            .build()
            .unwrap();
        let vm = Vm::builder(&hanging).agent_timeout(Duration::from_millis(100));
        let error = vm.start().unwrap().wait_ready().unwrap_err().to_string();
        assert!(
            error.contains("used up its 100ms before its agent answered"),
            "{error}"
        );

        let unplaceable = shell_guest().cpus(2).pin([999, 0]).build().unwrap();
        Vm::builder(&unplaceable).start().unwrap_err();
    };
    on_host(intel(), || {
        let (silent, _writer) = io::pipe().unwrap();
        assert_leaves_nothing(|| work(&silent));
    });
}

#[test]
#[ignore = "a sweep: `cargo lab check-all slow-tests` runs it"]
fn two_hundred_rounds_and_sixteen_vms_at_once_leave_nothing_behind() {
    let work = || {
        let original = start(shell_guest());
        ask(&original, "true");
        let snapshot = snapshot_of(&original);
        let clone = || Vm::restore(&snapshot).start().unwrap();
        let rounds = |count| {
            (0..count).for_each(|round| {
                assert_eq!(ask(&clone(), &format!("echo {round}")), round.to_string())
            });
            HEAP.0.load(Relaxed)
        };
        let early = rounds(20);
        let late = rounds(180);
        assert!(late < early + 180, "{early} {late}");

        let vms = [(); 16].map(|()| clone());
        thread::scope(|scope| {
            for (index, vm) in vms.iter().enumerate() {
                scope.spawn(move || behave(index, vm));
            }
        });
        assert_eq!(ask(&original, "ls /mine 2> /dev/null || echo none"), "none");
    };
    on_host(intel(), || assert_leaves_nothing(work));
}

/// The first four guests go wrong, each in its own way.
fn behave(index: usize, vm: &Vm) {
    let fail = |command: Command| vm.run(&command).unwrap_err();
    let briefly = |text| script(text).timeout(Duration::from_millis(100));
    match index {
        0 => {
            let crashed = fail(script("echo c > /proc/sysrq-trigger"));
            assert!(
                matches!(
                    crashed,
                    Error::Ended {
                        exit: Exit::Panic,
                        ..
                    }
                ),
                "{crashed}"
            );
        }
        1 => {
            vm.launch(&script(
                "echo 0 > /proc/sys/kernel/panic; echo c > /proc/sysrq-trigger",
            ))
            .ok();
            assert!(matches!(fail(briefly("sleep 1000")), Error::TimedOut(_)));
            vm.stop();
        }
        2 => {
            assert!(matches!(
                fail(briefly("while :; do :; done")),
                Error::TimedOut(_)
            ));
            assert_eq!(ask(vm, "echo alive"), "alive");
        }
        3 => {
            let flooded = fail(script("cat /dev/zero").max_output(100_000));
            assert!(
                matches!(flooded, Error::TooMuchOutput(100_000)),
                "{flooded}"
            );
        }
        _ => assert_eq!(
            ask(vm, &format!("echo {index} >> /mine; cat /mine")),
            index.to_string()
        ),
    }
}

#[test]
fn vcpu_threads_are_named_and_pinned() {
    on_host(Host::emulated().cpus(2), || {
        let vm = start(shell_guest().cpus(3).pin([1, 0]));
        let threads = vm.vcpus().iter().map(|vcpu| {
            ["Name:", "Cpus_allowed_list:"].map(|name| status_field(vcpu.thread_id(), name))
        });
        assert_eq!(
            Vec::from_iter(threads),
            [["vcpu0", "1"], ["vcpu1", "0"], ["vcpu2", "1"]]
        );
    });
}
