//! The VMM, end to end. What needs no PMU and one vCPU runs on the AMD host, which is the quickest.

mod boot;
mod c_programs;
mod commands;
mod conversation;
mod disks_and_networks;
mod elf;
mod emulator_filter;
mod environment;
mod events;
mod filter;
mod firecracker;
mod guest_images;
mod host_fs;
mod host_side;
mod hosts;
mod images;
mod interruptions;
mod kernel_arguments;
mod library;
mod limits;
mod measuring;
mod meter;
mod nmi;
mod observe;
mod profiles;
mod program;
mod puppet;
mod quick_start;
mod regions;
mod sandbox;
mod sapphire_rapids;
mod series;
mod settings;
mod shares;
mod shell;
mod small_devices;
mod snapshots;
mod spin_boost;
mod switching;
mod terminal;
mod topdown;
mod verify;

use tallyvm_guest_tests::Host;

/// With two CPUs, QEMU now and then runs stale code on one while Linux patches it on the other.
fn amd() -> Host {
    Host::amd()
}

/// For guests with several vCPUs, under one of which the AMD host's timer has been seen to stop.
fn intel() -> Host {
    Host::emulated().cpus(1)
}
