//! What a PMI and an exit cost in each mode, by the simulator's meter. `--nocapture` shows the table.

use std::process::Command;

use tallyvm_guest_tests::pmu::cost::{BRANCHES, Costs, PERIOD, RUNS};
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_guest_tests::{Host, NO_THROTTLING, Ran, on_host};

fn in_guest(host: Host, mode: &str) -> Costs {
    on_host(host.lab_only(), || {
        let mut tallyvm = Command::new("tallyvm");
        tallyvm.args(["run", mode, "--pin", "1", "--cmdline", NO_THROTTLING]);
        serde_json::from_str(&Ran::of(tallyvm.args(["--", "pmu-cost"])).succeeds()).unwrap()
    })
}

fn exits(reading: &Reading) -> u64 {
    reading.exits
}

fn instructions(reading: &Reading) -> u64 {
    reading.instructions
}

fn to_one_decimal(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn on_bare_metal(host: Host) -> Costs {
    on_host(host.lab_only(), || {
        pin_thread(0, 1);
        Costs::measure()
    })
}

fn slowdown(costs: &Costs, bare_metal: &Costs) -> f64 {
    costs.per_pmi(instructions) / bare_metal.per_pmi(instructions)
}

/// Prints the table, whose first row is bare metal, and checks that no mode loses a PMI.
fn report(host: &str, modes: &[(&str, Costs)]) {
    println!("simulated, {host:7}  ----------- per PMI -----------    -- per CPUID --");
    println!("              PMIs  exits   MSRs  instructions  ratio   MSRs  instructions");
    for (name, costs) in modes {
        println!(
            "{name:12}{:6}{:7.1}{:7.1}{:14.0}{:7.2}{:7.1}{:14.0}",
            costs.sampling.pmis,
            costs.per_pmi(exits),
            costs.per_pmi(Reading::msr_accesses),
            costs.per_pmi(instructions),
            slowdown(costs, &modes[0].1),
            costs.per_exit(Reading::msr_accesses),
            costs.per_exit(instructions),
        );
    }

    let in_all_runs = RUNS as u64 * BRANCHES / PERIOD;
    for (name, costs) in modes {
        assert_eq!(costs.counting.pmis, 0, "{name}");
        assert_eq!(costs.sampling.pmis, BRANCHES / PERIOD, "{name}");
        assert_eq!(costs.nmis_handled, in_all_runs, "{name}");
        assert_eq!(costs.pmis_handled, in_all_runs, "{name}");
    }
}

fn assert_targets(bare_metal: &Costs, passthrough: &Costs, nmi: &Costs) {
    assert!(to_one_decimal(passthrough.per_pmi(exits)) <= 2.0);
    assert!(passthrough.per_pmi(Reading::msr_accesses) <= 12.0);
    assert!(slowdown(passthrough, bare_metal) <= 3.0);

    assert_eq!(to_one_decimal(nmi.per_pmi(exits)), 1.0);
    assert!(slowdown(nmi, bare_metal) <= 1.8);
    for (with, without) in [
        (nmi.exits, passthrough.exits),
        (nmi.exits_while_counting, passthrough.exits_while_counting),
    ] {
        assert!(with.instructions * 100 <= without.instructions * 105);
    }
}

#[test]
fn passthrough_meets_its_targets_and_no_mode_loses_a_pmi() {
    let bare_metal = on_bare_metal(Host::patched());
    let emulated = in_guest(Host::emulated(), "--pmu");
    let mediated = in_guest(Host::mediated(), "--pmu");
    let passthrough = in_guest(Host::patched(), "--pmu-passthrough");
    let nmi = in_guest(Host::patched(), "--nmi-passthrough");
    let modes = [
        ("bare metal", bare_metal),
        ("emulated", emulated),
        ("mediated", mediated),
        ("passthrough", passthrough),
        ("NMI", nmi),
    ];
    report("xAPIC", &modes);

    assert_targets(&bare_metal, &passthrough, &nmi);
    let msrs_per_exit = |costs: &Costs| to_one_decimal(costs.per_exit(Reading::msr_accesses));
    assert!(msrs_per_exit(&passthrough) <= msrs_per_exit(&emulated));
}

#[test]
fn passthrough_meets_its_targets_on_an_x2apic_host() {
    let host = || Host::patched().x2apic();
    let bare_metal = on_bare_metal(host());
    let passthrough = in_guest(host(), "--pmu-passthrough");
    let nmi = in_guest(host(), "--nmi-passthrough");
    let modes = [
        ("bare metal", bare_metal),
        ("passthrough", passthrough),
        ("NMI", nmi),
    ];
    report("x2APIC", &modes);

    assert_targets(&bare_metal, &passthrough, &nmi);
}
