//! The machine that a guest made for Firecracker expects.

use std::sync::mpsc;
use std::time::Duration;

use tallyvm::{Config, DEFAULT_BOOT_ARGS, Exit, Vm};
use tallyvm_guest_tests::{Image, on_host};

use crate::library::{ask, shell_guest, start};
use crate::shell::make_initrd_that_signals;
use crate::{amd, intel};

#[test]
fn a_kernel_without_acpi_finds_its_threads_and_devices() {
    on_host(intel(), || {
        let script = "cd /sys/devices/system/cpu; cat cpu?/topology/thread_siblings_list; dmesg";
        let config = shell_guest()
            .boot_args("console=ttyS0 quiet reboot=k panic=1 acpi=off -- for-init")
            .cpus(4)
            .smt(true);
        let refusal = config.clone().cpus(3).build().unwrap_err().to_string();
        assert!(refusal.contains("even number"), "{refusal}");

        let vm = start(config);
        let refusal = vm.send_ctrl_alt_del().unwrap_err().to_string();
        assert!(refusal.contains("no keyboard"), "{refusal}");
        let output = ask(&vm, script);
        assert!(output.starts_with("0-1\n0-1\n2-3\n2-3\n"), "{output}");
        assert!(output.contains("MPTABLE: OEM ID: TALLY"), "{output}");
        assert!(!output.contains("WARNING"), "{output}");
    });
}

/// The lab's own kernel has no keyboard driver.
#[test]
fn a_guest_signals_its_boot_and_reboots_on_ctrl_alt_del() {
    on_host(amd().image(Image::Debian), || {
        make_initrd_that_signals([122, 123]);
        let config = Config::builder(Image::Debian.path())
            .initrd("initrd")
            .boot_args(DEFAULT_BOOT_ARGS)
            .keyboard(true);
        let (signal, signals) = mpsc::channel();
        let vm = Vm::builder(&config.build().unwrap())
            .on_boot_signal(move || signal.send(()).unwrap())
            .start()
            .unwrap();
        signals.recv().unwrap();
        assert_eq!(vm.wait_timeout(Duration::from_millis(200)).unwrap(), None);
        vm.send_ctrl_alt_del().unwrap();
        assert_eq!(vm.wait().unwrap(), Exit::Reboot);
        assert!(signals.try_recv().is_err());
    });
}
