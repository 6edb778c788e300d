//! The kernel series, driven through `tallyvm-vpmu` by guests with no OS in the way.
//!
//! A scenario returns what went wrong instead of panicking, so that the same code can be shown to
//! fail with its mechanism taken out. Scenarios share boots.

mod apic;
mod bare_vm;
mod branches;
mod emulation;
mod gates;
mod guest;
mod header;
mod interrupts;
mod isolation;
mod kernel_log;
mod machine;
mod msr_filter;
mod puppet;
mod registers;
mod selftest;
mod switches;
mod symptoms;
mod uapi;

use std::fmt::Debug;
use std::thread;

use tallyvm_guest_tests::pmu::{pin_thread, schedule};
use tallyvm_guest_tests::{Host, on_host};

use switches::assert_needs;

const TEST_CPU: usize = 0;
const GUEST_CPU: usize = 1;

type Outcome = Result<(), String>;
type Scenario = (&'static str, fn() -> Outcome);

macro_rules! scenario {
    ($function:path) => {
        (stringify!($function), $function)
    };
}

mod arch_lbr;
mod auto_unmask;
mod eviction;
mod fast_selectors;
mod filter;
mod groups;
mod lazy_arming;
mod lbr;
mod meter;
mod nmi;
mod observed;
mod random;
mod subsets;
mod topdown;
mod tsx;

const FOR_ANY_HOST: &[Scenario] = &[
    scenario!(uapi::configuration_is_validated_and_read_back),
    scenario!(uapi::each_flag_needs_passthrough_enabled),
    scenario!(uapi::a_vm_without_a_pmu_has_no_passthrough),
    scenario!(uapi::only_a_vm_that_opts_in_defers_the_switch),
    scenario!(emulation::emulated_instructions_count),
    scenario!(emulation::intercepted_registers_are_current),
];

/// These take PMIs, and so run with NMI passthrough too.
const FOR_ANY_MODE: &[Scenario] = &[
    scenario!(isolation::two_vms_on_one_cpu),
    scenario!(isolation::beside_a_vm_that_did_not_opt_in),
    scenario!(isolation::beside_a_process_that_counts),
    scenario!(isolation::while_moving_between_cpus),
    scenario!(isolation::while_the_host_counts_the_cpu),
    scenario!(isolation::while_the_host_counts_the_vcpu_thread),
    scenario!(isolation::while_the_vmm_maps_an_event),
    scenario!(interrupts::pmis_in_xapic_mode),
    scenario!(interrupts::pmis_in_x2apic_mode),
    scenario!(interrupts::pmis_beside_other_nmis),
    scenario!(interrupts::pmis_while_the_host_opens_events),
];

fn ensure(holds: bool, otherwise: impl Into<String>) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn ensure_eq<T: PartialEq + Debug>(seen: T, expected: T, what: &str) -> Outcome {
    ensure(
        seen == expected,
        format!("{what}: {seen:x?}, not {expected:x?}"),
    )
}

fn on_test_cpu(host: Host, body: impl FnOnce()) {
    on_host(host, || {
        pin_thread(0, TEST_CPU);
        body();
    });
}

/// For scenarios whose guests are [puppets](puppet::Puppet), which run on the test's own thread.
fn on_guest_cpu(host: Host, body: impl FnOnce()) {
    on_host(host, || {
        pin_thread(0, GUEST_CPU);
        body();
    });
}

/// Runs `work` on the guest's CPU, in turns with the guest.
fn beside_the_guest<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let neighbour = scope.spawn(|| {
            pin_thread(0, GUEST_CPU);
            work()
        });
        neighbour.join().unwrap()
    })
}

/// Runs `work` on the guest's CPU, which it takes from the guest whenever it is ready to run.
fn preempt_the_guest<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    // The new thread inherits the policy, and so need not wait for its first turn.
    schedule(libc::SCHED_FIFO, 1);
    let value = beside_the_guest(work);
    schedule(libc::SCHED_OTHER, 0);
    value
}

fn assert_pass(scenarios: &[Scenario]) {
    let outcomes = scenarios.iter().map(|(name, scenario)| {
        println!("{name}");
        Some(format!("{name}: {}", scenario().err()?))
    });
    let failures: Vec<_> = outcomes.flatten().collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn scenarios_pass() {
    on_test_cpu(Host::patched(), || {
        assert_pass(&[FOR_ANY_HOST, FOR_ANY_MODE].concat())
    });
}

#[test]
#[ignore = "a kernel of its own: `cargo lab check-all slow-tests` runs it"]
fn scenarios_pass_with_kvm_as_modules_and_with_skid() {
    on_test_cpu(Host::modules().skid(40), || {
        assert_pass(&[FOR_ANY_HOST, FOR_ANY_MODE].concat())
    });
}

#[test]
fn scenarios_that_could_upset_a_real_host_pass() {
    on_test_cpu(Host::patched().lab_only(), || {
        assert_pass(&[
            scenario!(isolation::beside_a_process_that_uses_the_msrs),
            scenario!(interrupts::lvtpc_writes_while_the_apic_map_changes),
        ]);
    });
}

#[test]
fn isolation_from_neighbours_needs_the_switch() {
    on_test_cpu(Host::switchable(), || {
        assert_needs("switch", scenario!(isolation::two_vms_on_one_cpu));
        assert_needs(
            "switch",
            scenario!(isolation::beside_a_vm_that_did_not_opt_in),
        );
        assert_needs(
            "switch",
            scenario!(isolation::beside_a_process_that_uses_the_msrs),
        );
        assert_needs("switch", scenario!(isolation::beside_a_process_that_counts));
        assert_needs("switch", scenario!(isolation::while_moving_between_cpus));
    });
}

#[test]
fn isolation_from_host_perf_needs_each_hook() {
    on_test_cpu(Host::switchable(), || {
        for mechanism in ["reclaim", "fallback"] {
            assert_needs(
                mechanism,
                scenario!(isolation::while_the_host_counts_the_cpu),
            );
            assert_needs(
                mechanism,
                scenario!(isolation::while_the_host_counts_the_vcpu_thread),
            );
        }
        assert_needs(
            "dirty_reclaim",
            scenario!(isolation::while_the_vmm_maps_an_event),
        );
        assert_needs(
            "snapshot_guard",
            scenario!(isolation::while_the_host_takes_branch_snapshots),
        );
    });
}

#[test]
fn a_resident_pmu_needs_write_through_and_its_lvtpc_passed_on() {
    on_test_cpu(Host::switchable(), || {
        assert_needs(
            "write_through",
            scenario!(emulation::emulated_instructions_count),
        );
        assert_needs(
            "write_through",
            scenario!(emulation::intercepted_registers_are_current),
        );
        assert_needs("lvtpc_sync", scenario!(interrupts::pmis_in_xapic_mode));
        assert_needs("lvtpc_sync", scenario!(interrupts::pmis_in_x2apic_mode));
    });
}
