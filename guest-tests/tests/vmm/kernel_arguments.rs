//! Guests that are told to do without the I/O APIC, the local APIC or kvmclock.

use std::fs;
use std::time::{Duration, Instant, SystemTime};

use tallyvm::{Drive, Exit, Vm};
use tallyvm_guest_tests::{on_host, sh};

use crate::firecracker::wait_until;
use crate::intel;
use crate::library::{ask, script, shell_guest, snapshot_of};
use crate::shell::make_initrd_with;

const COMPLAINTS: [&str; 7] = [
    "WARNING",
    "BUG",
    "Oops",
    "ACPI Error",
    "ACPI BIOS",
    "Unable to read current time",
    "unstable",
];

/// Boots a guest with the agent and so many disks. Returns its clone.
fn check_guest_and_clone(arguments: &str, cpus: u32, disks: u8) -> Vm {
    println!("{arguments}");
    let mut config = shell_guest().cmdline(arguments).cpus(cpus);
    let letters = String::from_iter((b'a'..b'a' + disks).map(char::from));
    for letter in letters.chars().map(String::from) {
        fs::write(&letter, letter.repeat(4096)).unwrap();
        config = config.drive(Drive::new(&letter, &letter));
    }
    let config = config.build().unwrap();
    let vm = Vm::builder(&config).sandbox(true).start().unwrap();
    let log = ask(&vm, "dmesg");
    for complaint in COMPLAINTS {
        assert!(!log.contains(complaint), "{complaint}: {log}");
    }

    let snapshot = snapshot_of(&vm);
    drop(vm);
    let clone = Vm::restore(&snapshot).start().unwrap();
    assert_eq!(ask(&clone, "nproc"), cpus.to_string());
    let read_disks = "for disk in /dev/vd?; do head -c 1 $disk; done";
    assert_eq!(ask(&clone, read_disks), letters);
    // More than the UART takes without an interrupt.
    ask(&clone, "printf '%0100d\n' 7 > /dev/console");
    wait_until(|| clone.console_tail().ends_with(&format!("{:0100}", 7)));

    let exits = || clone.vcpus()[0].statistics().read().unwrap().exits;
    let exits_before = exits();
    let start = Instant::now();
    ask(&clone, "sleep 3");
    let slept = start.elapsed();
    assert!((3000..3500).contains(&slept.as_millis()), "{slept:?}");
    let exits_asleep = exits() - exits_before;
    assert!(exits_asleep < 10_000, "{exits_asleep}");
    clone
}

fn check_power_off(vm: &Vm) {
    vm.run(&script("poweroff -f")).unwrap_err();
    assert_eq!(vm.wait().unwrap(), Exit::PowerOff);
}

#[test]
fn without_the_apics_interrupts_come_through_the_pics() {
    on_host(intel(), || {
        // Eleven devices are more than the PICs have lines for.
        for (arguments, cpus, disks) in [("noapic", 2, 10), ("nolapic", 1, 1)] {
            let clone = check_guest_and_clone(arguments, cpus, disks);
            let interrupts = ask(&clone, "cat /proc/interrupts");
            assert!(interrupts.contains("XT-PIC"), "{interrupts}");
            assert!(!interrupts.contains("IO-APIC"), "{interrupts}");
            check_power_off(&clone);
        }
    });
}

#[test]
fn without_kvmclock_the_tsc_keeps_the_time() {
    on_host(intel(), || {
        let clone = check_guest_and_clone("nopv", 2, 1);
        let source = "cat /sys/devices/system/clocksource/*/current_clocksource";
        assert_eq!(ask(&clone, source), "tsc");
        check_power_off(&clone);

        // No agent sets this guest's date, and its console has input.
        make_initrd_with("read keys; echo $keys $(busybox date +%s); poweroff -f");
        let run = "echo typed | tallyvm run --initrd initrd --cmdline no-kvmclock --timeout 1m";
        let console = sh(run).output();
        let (_, date) = console.trim().rsplit_once("typed ").expect(&console);
        let date = date.lines().next().unwrap();
        let date = SystemTime::UNIX_EPOCH + Duration::from_secs(date.parse().unwrap());
        assert!(date.elapsed().unwrap().as_secs() < 5, "{console}");
    });
}
