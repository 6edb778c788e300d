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

#[test]
fn passthrough_meets_its_targets_and_no_mode_loses_a_pmi() {
    let bare_metal = on_host(Host::patched().lab_only(), || {
        pin_thread(0, 1);
        Costs::measure()
    });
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
    let slowdown = |costs: &Costs| costs.per_pmi(instructions) / bare_metal.per_pmi(instructions);

    println!("simulated counts    ----------- per PMI -----------    -- per CPUID --");
    println!("              PMIs  exits   MSRs  instructions  ratio   MSRs  instructions");
    for (name, costs) in &modes {
        println!(
            "{name:12}{:6}{:7.1}{:7.1}{:14.0}{:7.2}{:7.1}{:14.0}",
            costs.sampling.pmis,
            costs.per_pmi(exits),
            costs.per_pmi(Reading::msr_accesses),
            costs.per_pmi(instructions),
            slowdown(costs),
            costs.per_exit(Reading::msr_accesses),
            costs.per_exit(instructions),
        );
    }

    for (name, costs) in &modes {
        assert_eq!(costs.counting.pmis, 0, "{name}");
        assert_eq!(costs.sampling.pmis, BRANCHES / PERIOD, "{name}");
        let in_all_runs = RUNS as u64 * BRANCHES / PERIOD;
        assert_eq!(costs.nmis_handled, in_all_runs, "{name}");
        assert_eq!(costs.pmis_handled, in_all_runs, "{name}");
    }
    assert!(to_one_decimal(passthrough.per_pmi(exits)) <= 2.0);
    assert!(passthrough.per_pmi(Reading::msr_accesses) <= 12.0);
    assert!(slowdown(&passthrough) <= 3.0);
    let msrs_per_exit = |costs: &Costs| to_one_decimal(costs.per_exit(Reading::msr_accesses));
    assert!(msrs_per_exit(&passthrough) <= msrs_per_exit(&emulated));

    assert_eq!(to_one_decimal(nmi.per_pmi(exits)), 1.0);
    assert!(slowdown(&nmi) <= 1.8);
    let within_5_percent = |a: Reading, b: Reading| a.instructions * 100 <= b.instructions * 105;
    assert!(within_5_percent(nmi.exits, passthrough.exits));
    assert!(within_5_percent(
        nmi.exits_while_counting,
        passthrough.exits_while_counting
    ));
}
