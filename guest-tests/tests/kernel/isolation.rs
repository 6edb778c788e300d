//! Guests and the host never see or disturb each other's counters.
//!
//! The first two scenarios are the thesis' experiments (4.4.1).

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use tallyvm_guest_tests::in_lab;
use tallyvm_guest_tests::pmu::event::{self, BRANCHES, Event, Target};
use tallyvm_guest_tests::pmu::msr::{self, *};
use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_guest_tests::pmu::workload::{known_loop, same_count};
use tallyvm_vpmu::Mode;
use vm_memory::{FileOffset, MmapRegion};

use crate::apic::{self, AS_NMI, LVTPC, X2APIC};
use crate::bare_vm::{BareVm, Options};
use crate::guest::{Mailbox, arm_with, count, rdmsr, wrmsr};
use crate::{GUEST_CPU, Outcome, TEST_CPU, beside_the_guest, ensure};

const EXITS_PER_ROUND: u64 = 2;
/// Enough to dwarf what the host does in a round, even with lockdep and a timer tick.
const SPINS_PER_ROUND: u64 = 150_000;
const DISTURBANCES: usize = 10;

/// The registers in which a witness keeps values of its own. Counter 0 does its counting.
const MARKED: [u32; 8] = [
    A_PMC0 + 1,
    A_PMC0 + 2,
    A_PMC0 + 3,
    FIXED_CTR0,
    FIXED_CTR0 + 1,
    FIXED_CTR0 + 2,
    EVTSEL0 + 2,
    EVTSEL0 + 3,
];

/// A value that tells whose register it is, and that enables nothing in a selector.
fn mark(owner: u64, msr: u32) -> u64 {
    owner << 12 | u64::from(msr)
}

/// Expects a clean PMU, marks it, and then counts a known loop and checks its marks until stopped.
extern "C" fn witness(mailbox: &Mailbox) {
    const OVERFLOWED: u64 = 1 << 1;
    let owner = mailbox.argument.load(SeqCst);
    let fixed_control = (owner & 3) << 4;
    let count_branches = EVENT_BRANCHES | EVTSEL_OS | EVTSEL_EN;

    // Or these reads would not reach the hardware.
    arm_with(1);
    for msr in [A_PMC0, EVTSEL0, FIXED_CTR_CTRL, GLOBAL_STATUS] {
        mailbox.check(rdmsr(msr), 0);
    }
    for msr in MARKED {
        mailbox.check(rdmsr(msr), 0);
    }

    // A guest can set a status bit only by an overflow. It then stays ready for another PMI.
    apic::enable(X2APIC);
    apic::write(LVTPC, AS_NMI);
    wrmsr(GLOBAL_CTRL, 0);
    wrmsr(EVTSEL0 + 1, count_branches | EVTSEL_INT);
    wrmsr(PMC0 + 1, u64::MAX);
    count(OVERFLOWED, 1, 1000);
    apic::write(LVTPC, AS_NMI);

    wrmsr(EVTSEL0, count_branches);
    wrmsr(FIXED_CTR_CTRL, fixed_control);
    for msr in MARKED {
        wrmsr(msr, mark(owner, msr));
    }
    while !mailbox.stop.load(SeqCst) {
        wrmsr(A_PMC0, 0);
        count(1, EXITS_PER_ROUND, SPINS_PER_ROUND);
        mailbox.check_count(rdmsr(A_PMC0), EXITS_PER_ROUND + SPINS_PER_ROUND);
        mailbox.check(rdmsr(GLOBAL_STATUS), OVERFLOWED);
        mailbox.check(mailbox.nmis.load(SeqCst), 1);
        for msr in MARKED {
            mailbox.check(rdmsr(msr), mark(owner, msr));
        }
        mailbox.rounds.fetch_add(1, SeqCst);
    }
}

fn start_witness(options: Options) -> BareVm {
    let vm = BareVm::start(options, witness);
    vm.wait_for_a_round();
    vm
}

fn two_vms(second_mode: Mode) -> Outcome {
    let mut first = start_witness(Options::passthrough(1));
    let mut second = start_witness(Options {
        mode: second_mode,
        ..Options::passthrough(2)
    });
    // They share a CPU, so each of these waits needs a switch from one to the other.
    for _ in 0..3 {
        first.wait_for_a_round();
        second.wait_for_a_round();
    }
    let loads = first.counts().pmu_loads;
    first.finish().and(second.finish())?;
    ensure(loads >= 2, format!("only {loads} loads"))
}

pub fn two_vms_on_one_cpu() -> Outcome {
    two_vms(Mode::Passthrough)
}

pub fn beside_a_vm_that_did_not_opt_in() -> Outcome {
    two_vms(Mode::Kvm)
}

pub fn beside_a_process_that_uses_the_msrs() -> Outcome {
    const HOST: u64 = 3;
    let mut vm = start_witness(Options::passthrough(1));
    let host = beside_the_guest(|| {
        let msrs = msr::Device::open(GUEST_CPU).unwrap();
        for _ in 0..DISTURBANCES {
            for msr in MARKED {
                let seen = msrs.read(msr).unwrap();
                ensure(seen != mark(1, msr), format!("the host saw {seen:#x}"))?;
                msrs.write(msr, mark(HOST, msr)).unwrap();
            }
            vm.wait_for_a_round();
        }
        Ok(())
    });
    vm.finish().and(host)
}

pub fn beside_a_process_that_counts() -> Outcome {
    let count_with_breaks = || {
        beside_the_guest(|| {
            Event::user_branches(0).count(&mut || {
                for _ in 0..DISTURBANCES {
                    known_loop(SPINS_PER_ROUND);
                    thread::sleep(Duration::from_micros(200));
                }
            })
        })
    };
    let alone = count_with_breaks();
    let mut vm = start_witness(Options::passthrough(1));
    let loads_before = vm.counts().pmu_loads;
    let shared = count_with_breaks();
    let loads = vm.counts().pmu_loads - loads_before;
    vm.finish()?;
    ensure(loads >= 2, format!("only {loads} loads"))?;
    ensure(
        same_count(shared, alone, in_lab()),
        format!("the host counted {shared} beside the guest and {alone} alone"),
    )
}

pub fn while_moving_between_cpus() -> Outcome {
    let mut vm = start_witness(Options::passthrough(1));
    for cpu in [TEST_CPU, GUEST_CPU].repeat(DISTURBANCES / 2) {
        pin_thread(vm.thread_id(), cpu);
        vm.wait_for_a_round();
    }
    vm.finish()
}

/// Events opened from another CPU arrive by IPI, while the vCPU keeps its CPU.
fn while_the_host_opens_events(target: impl Fn(&BareVm) -> Target) -> Outcome {
    let mut vm = start_witness(Options::passthrough(1));
    let mut host = Ok(());
    for _ in 0..DISTURBANCES {
        let event = Event::open(event::attributes(BRANCHES), target(&vm)).unwrap();
        let rounds_before = vm.mailbox().rounds.load(SeqCst);
        let counted = event.count(&mut || vm.wait_for_a_round());
        let guests_own = (vm.mailbox().rounds.load(SeqCst) - rounds_before) * SPINS_PER_ROUND;
        // The event sees KVM handle the guest's few exits, and nothing of the guest's loop.
        host = host.and(ensure(
            counted > 0 && counted < guests_own / 4,
            format!("the host counted {counted} branches while the guest ran {guests_own}"),
        ));
        drop(event);
        vm.wait_for_a_round();
    }
    let counts = vm.counts();
    vm.finish().and(host)?;
    ensure(
        counts.pmu_reclaims > 0 && counts.pmu_fallbacks > 0 && counts.pmu_loads > 1,
        format!("the PMU did not change hands: {counts:?}"),
    )
}

pub fn while_the_host_counts_the_cpu() -> Outcome {
    while_the_host_opens_events(|_| Target::Cpu(GUEST_CPU))
}

pub fn while_the_host_counts_the_vcpu_thread() -> Outcome {
    while_the_host_opens_events(|vm| Target::Thread(vm.thread_id()))
}

/// Mapping an event makes every CPU that runs the process zero the counters that it last used.
pub fn while_the_vmm_maps_an_event() -> Outcome {
    let mut vm = start_witness(Options::passthrough(1));
    for _ in 0..DISTURBANCES {
        let used = Event::open(event::attributes(BRANCHES), Target::Cpu(GUEST_CPU)).unwrap();
        used.count(&mut || ());
        drop(used);
        vm.wait_for_a_round();

        let mapped = Event::user_branches(0).file().try_clone().unwrap();
        let page = Some(FileOffset::new(mapped, 0));
        let shared = libc::MAP_SHARED;
        let _mapping = MmapRegion::<()>::build(page, 4096, libc::PROT_READ, shared).unwrap();
        vm.wait_for_a_round();
    }
    vm.finish()
}

/// Needs the `switchable` kernel, which stands in for the BPF program.
pub fn while_the_host_takes_branch_snapshots() -> Outcome {
    let mut vm = start_witness(Options::passthrough(1));
    for _ in 0..DISTURBANCES {
        crate::switches::set("snapshot_on_cpu", GUEST_CPU);
        vm.wait_for_a_round();
    }
    vm.finish()
}
