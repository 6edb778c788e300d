//! What a restore costs, by the simulator's meter. `--nocapture` shows the figures.

use tallyvm::pmu::{Mode, Request};
use tallyvm::{Command, Config, ConfigBuilder, InstalledKernel, Snapshot, Vm};
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::{Host, Image, on_host, sh};

use crate::library::{shell_guest, snapshot_of};

/// The instructions from nothing to a first reply, by a boot and by a restore.
fn cold_and_warm(guest: ConfigBuilder, memory_mib: u64) -> [u64; 2] {
    let command = Command::new("cat")
        .input("request")
        .events(["instructions:u"]);
    let first_reply = |start: &dyn Fn() -> Vm| {
        let before = Reading::now();
        let vm = start();
        assert_eq!(vm.run(&command).unwrap().stdout, b"request");
        ((Reading::now() - before).instructions, vm)
    };
    let config = guest.program("cat").memory_mib(memory_mib);
    let config = config.pmu(Request::new(Mode::Passthrough)).build().unwrap();
    let (cold, original) = first_reply(&|| Vm::builder(&config).start().unwrap());
    snapshot_of(&original);
    drop(original);
    let restore = || {
        Vm::restore(&Snapshot::open("state", "memory").unwrap())
            .start()
            .unwrap()
    };
    // What a machine that was dropped leaves for the kernel to clean up lands in some.
    let mut warm = [(); 3].map(|()| first_reply(&restore).0);
    warm.sort_unstable();
    println!(
        "simulated, {memory_mib} MiB: boot {cold}, restore {}",
        warm[1]
    );
    [cold, warm[1]]
}

#[test]
#[ignore = "it simulates the unpacking of a kernel: `cargo lab check-all slow-tests` runs it"]
fn a_restore_costs_under_a_tenth_of_a_boot_of_the_distributions_kernel() {
    let host = Host::patched().cpus(1).lab_only();
    on_host(host.image(Image::DebianInstalled), || {
        let archive = Image::DebianInstalled.path();
        sh(&format!("tar -xf {} -C /", archive.display())).succeeds();
        let kernel = InstalledKernel::find().unwrap();
        let guest = Config::builder(kernel.image).modules(kernel.modules);
        let [cold, warm] = cold_and_warm(guest, 256);
        assert!(10 * warm <= cold);
    });
}

#[test]
fn a_restore_costs_under_a_third_of_a_minimal_boot_and_little_more_with_ten_times_the_memory() {
    on_host(Host::patched().cpus(1).lab_only(), || {
        let [[cold, warm], [_, warm_when_large]] =
            [128, 1280].map(|memory_mib| cold_and_warm(shell_guest(), memory_mib));
        assert!(3 * warm <= cold && 2 * warm_when_large <= 3 * warm);
    });
}
