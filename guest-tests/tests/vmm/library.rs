//! The library is a good guest in its caller's process.

use std::os::fd::AsFd;
use std::time::Duration;
use std::{env, fs, io, thread};

use tallyvm::{Config, ConfigBuilder, Exit, Program, Vm};
use tallyvm_guest_tests::{Host, on_host};

use crate::intel;

fn config(program: Program) -> ConfigBuilder {
    Config::builder(env::var_os("TALLYVM_KERNEL").unwrap()).program(program)
}

pub fn status_field(thread: impl std::fmt::Display, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    value.unwrap().trim().into()
}

/// Descriptors, mappings that a VM makes, and what becomes of each signal.
fn holdings() -> (usize, usize, [String; 3]) {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let is_a_vms = |line: &&str| line.contains("kvm") || line.ends_with(" 262144 kB");
    // The C library takes a signal of its own with the first thread, which has long been made.
    let signals = ["SigCgt:", "SigIgn:", "SigBlk:"].map(|name| status_field("thread-self", name));
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
    (descriptors, maps.lines().filter(is_a_vms).count(), signals)
}

#[test]
fn vms_share_a_process_and_leave_nothing_behind() {
    on_host(intel(), || {
        // An input that stays open and silent must not keep a thread waiting.
        let (silent, _writer) = io::pipe().unwrap();
        let (before, threads) = (holdings(), status_field("self", "Threads:"));

        let counting = config(Program::new("nproc")).cpus(3).build().unwrap();
        let vms = [(); 2].map(|()| Vm::builder(&counting).start().unwrap());
        assert_ne!(holdings().1, before.1);
        for vm in vms {
            let mut output = Vec::new();
            let finished = vm.run_program(Some(silent.as_fd()), &mut output, io::sink());
            assert!(finished.unwrap().status.success());
            assert_eq!(output, b"3\n");
            assert!(vm.vcpus()[2].statistics().read().unwrap().exits > 0);
            assert!(vm.run_program(None, io::sink(), io::sink()).is_err());
        }

        let endless = config(Program::new("sleep").args(["1000"]))
            .build()
            .unwrap();
        let start = || Vm::builder(&endless).console_input(silent.try_clone().unwrap());
        drop(start().start().unwrap());

        let vm = start().start().unwrap();
        assert_eq!(vm.wait_timeout(Duration::from_millis(10)).unwrap(), None);
        let stopped = thread::scope(|scope| {
            let running = scope.spawn(|| vm.run_program(None, io::sink(), io::sink()));
            vm.stop();
            running.join().unwrap()
        });
        assert!(stopped.unwrap_err().to_string().contains("was stopped"));
        assert_eq!(vm.wait().unwrap(), Exit::Stopped);
        drop(vm);

        // This kernel spins for ever after its panic.
        let hanging = config(Program::new("true")).cmdline("rdinit=/absent panic=0");
        let hanging = hanging.build().unwrap();
        let vm = Vm::builder(&hanging).boot_timeout(Duration::from_secs(2));
        let error = vm
            .start()
            .unwrap()
            .run_program(None, io::sink(), io::sink());
        assert!(
            error
                .unwrap_err()
                .to_string()
                .contains("used up its 2s before its agent answered")
        );

        let unplaceable = config(Program::new("true"))
            .cpus(2)
            .pin([999, 0])
            .build()
            .unwrap();
        Vm::builder(&unplaceable).start().unwrap_err();

        assert_eq!(holdings(), before);
        // A thread is still counted for a moment after it has been joined.
        while status_field("self", "Threads:") != threads {
            thread::yield_now();
        }
    });
}

#[test]
fn vcpu_threads_are_named_and_pinned() {
    on_host(Host::emulated().cpus(2), || {
        let config = config(Program::new("true")).cpus(3).pin([1, 0]);
        let vm = Vm::builder(&config.build().unwrap()).start().unwrap();
        let threads = vm.vcpus().iter().map(|vcpu| {
            ["Name:", "Cpus_allowed_list:"].map(|name| status_field(vcpu.thread_id(), name))
        });
        assert_eq!(
            Vec::from_iter(threads),
            [["vcpu0", "1"], ["vcpu1", "0"], ["vcpu2", "1"]]
        );
    });
}
