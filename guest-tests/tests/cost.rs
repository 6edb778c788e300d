//! What a PMI and an exit cost in each mode, by the simulator's meter. `--nocapture` shows the tables.

use tallyvm_guest_tests::pmu::access::AccessExits;
use tallyvm_guest_tests::pmu::cost::{BRANCHES, Costs, PERIOD, RUNS};
use tallyvm_guest_tests::pmu::cycle_model::modelled_cycles;
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::pmu::pin_thread;
use tallyvm_guest_tests::{Host, Image, NO_THROTTLING, on_host, sh};

const PASSTHROUGH_MODES: [&str; 2] = ["--pmu-passthrough", "--nmi-passthrough"];

/// For each PMI on bare metal, and in a guest's handler.
const OWN_MSR_ACCESSES: f64 = 7.0;

/// The MSR accesses that a host adds to those.
#[derive(Clone, Copy)]
struct HostAccesses {
    per_exit: f64,
    per_pmi: f64,
}

/// Sapphire Rapids saves `GLOBAL_CTRL` in the VMCS.
const NO_ACCESSES: HostAccesses = HostAccesses {
    per_exit: 0.0,
    per_pmi: 0.0,
};
/// Earlier processors read it into the MSR-store list.
const STORE_LIST: HostAccesses = HostAccesses {
    per_exit: 1.0,
    ..NO_ACCESSES
};
/// On an x2APIC host, its two accesses to its APIC are MSR accesses too.
const STORE_LIST_AND_X2APIC: HostAccesses = HostAccesses {
    per_pmi: 2.0,
    ..STORE_LIST
};

fn measure_guest(flags: &str) -> Costs {
    let run = format!("tallyvm run {flags} --pin 1 --cmdline '{NO_THROTTLING}'");
    serde_json::from_str(&sh(&format!("{run} -- pmu-cost")).succeeds()).unwrap()
}

fn in_guest(host: Host, flags: &str) -> Costs {
    on_host(host.lab_only(), || measure_guest(flags))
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

/// Measures a guest for each of `flags` and then the host itself, all in one boot of that host.
fn bare_metal_and_guests<const N: usize>(host: Host, flags: [&str; N]) -> (Costs, [Costs; N]) {
    let (guests, bare_metal) = on_host(host.lab_only(), || {
        let guests = Vec::from(flags.map(measure_guest));
        pin_thread(0, 1);
        (guests, Costs::measure())
    });
    (bare_metal, guests.try_into().unwrap())
}

fn slowdown(costs: &Costs, bare_metal: &Costs) -> f64 {
    costs.per_pmi(instructions) / bare_metal.per_pmi(instructions)
}

fn access_columns(exits: &AccessExits) -> String {
    let pairs = [exits.selector, exits.counter, exits.control];
    let pairs = pairs.map(|[read, write]| format!("{read}/{write}"));
    format!("{}{:7}", pairs.join("  "), exits.status)
}

/// Checks that just the MSR groups in `groups` skip exits, and that the others take one.
#[track_caller]
fn assert_passed_through(costs: &Costs, groups: &str) {
    let exits = |group| u64::from(!groups.contains(group));
    let expected = AccessExits {
        selector: [exits("selectors"); 2],
        counter: [exits("counters"); 2],
        control: [exits("globals"); 2],
        status: exits("globals"),
    };
    assert_eq!(costs.accesses, expected);
}

/// Prints the table, whose first row is bare metal, and checks that no mode loses a PMI.
fn report(host: &str, modes: &[(&str, Costs)]) {
    println!(
        "simulated, {host:8} ----------- per PMI -----------    -- per CPUID --       exits per read/write of"
    );
    println!(
        "              PMIs  exits   MSRs  instructions  ratio   MSRs  instructions   EVTSEL  PMC CTRL STATUS"
    );
    for (name, costs) in modes {
        println!(
            "{name:12}{:6}{:7.1}{:7.1}{:14.0}{:7.2}{:7.1}{:14.0}      {}",
            costs.sampling.pmis,
            costs.per_pmi(exits),
            costs.per_pmi(Reading::msr_accesses),
            costs.per_pmi(instructions),
            slowdown(costs, &modes[0].1),
            costs.per_exit(Reading::msr_accesses),
            costs.per_exit(instructions),
            access_columns(&costs.accesses),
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

#[track_caller]
fn assert_msr_accesses(costs: &Costs, host: HostAccesses) {
    let exits = to_one_decimal(costs.per_pmi(exits));
    let most = OWN_MSR_ACCESSES + host.per_pmi + exits * host.per_exit;
    let per_pmi = to_one_decimal(costs.per_pmi(Reading::msr_accesses));
    assert!(per_pmi <= most, "{per_pmi} MSR accesses");
}

/// The times are the thesis' for a PMI, in its table 4.2. Bare metal's gave the model a price, and the
/// guests' gave none.
fn assert_the_model_fits_the_thesis(bare_metal: &Costs, emulated: &Costs, nmi: &Costs) {
    for (name, costs, nanoseconds) in [("emulated", emulated, 23_981.0), ("NMI", nmi, 3076.0)] {
        let modelled = costs.per_pmi(modelled_cycles) / bare_metal.per_pmi(modelled_cycles);
        let measured = nanoseconds / 1953.0;
        println!(
            "{name}: {modelled:.2} times bare metal by the model, {measured:.2} in the thesis"
        );
        assert!((0.8..1.2).contains(&(modelled / measured)), "{name}");
    }
}

fn assert_targets(bare_metal: &Costs, passthrough: &Costs, nmi: &Costs, host: HostAccesses) {
    assert_msr_accesses(passthrough, host);
    assert_msr_accesses(nmi, host);
    assert!(to_one_decimal(passthrough.per_pmi(exits)) <= 2.0);
    assert!(slowdown(passthrough, bare_metal) <= 1.8);
    assert_passed_through(passthrough, "counters,globals");

    assert_passed_through(nmi, "counters,globals");
    assert_eq!(to_one_decimal(nmi.per_pmi(exits)), 1.0);
    assert!(slowdown(nmi, bare_metal) <= 1.45);
    for (with, without) in [
        (nmi.exits, passthrough.exits),
        (nmi.exits_while_counting, passthrough.exits_while_counting),
    ] {
        assert!(with.instructions * 100 <= without.instructions * 105);
    }
}

#[test]
fn passthrough_meets_its_targets_and_no_mode_loses_a_pmi() {
    let emulated = in_guest(Host::emulated(), "--pmu");
    let mediated = in_guest(Host::mediated(), "--pmu");
    let (bare_metal, [passthrough, nmi]) =
        bare_metal_and_guests(Host::patched(), PASSTHROUGH_MODES);
    let without_pmu: Reading = on_host(Host::patched().lab_only(), || {
        serde_json::from_str(&sh("tallyvm run --pin 1 -- pmu-cost exits").succeeds()).unwrap()
    });
    let modes = [
        ("bare metal", bare_metal),
        ("emulated", emulated),
        ("mediated", mediated),
        ("passthrough", passthrough),
        ("NMI", nmi),
    ];
    report("xAPIC", &modes);

    assert_targets(&bare_metal, &passthrough, &nmi, STORE_LIST);
    assert_the_model_fits_the_thesis(&bare_metal, &emulated, &nmi);
    let msrs_per_exit = |costs: &Costs| to_one_decimal(costs.per_exit(Reading::msr_accesses));
    assert!(msrs_per_exit(&passthrough) <= msrs_per_exit(&emulated) + STORE_LIST.per_exit);
    for costs in [passthrough, nmi] {
        for exits in [costs.exits, costs.exits_while_counting] {
            let most = without_pmu.instructions * 103 / 100;
            assert!(exits.instructions <= most, "{exits:?} {without_pmu:?}");
        }
    }
}

#[test]
fn passthrough_meets_its_targets_on_an_x2apic_host() {
    let host = Host::patched().allowing_lvtpc().image(Image::Patched);
    let [plain, direct] = PASSTHROUGH_MODES;
    let (guests, bare_metal) = on_host(host, || {
        let patched_guest = format!("{plain} --kernel {}", Image::Patched.path().display());
        let with_lvtpc = format!("{direct} --pmu-msrs counters,globals,lvtpc");
        let guests = [plain, &patched_guest, direct, &with_lvtpc].map(measure_guest);
        pin_thread(0, 1);
        (guests, Costs::measure())
    });
    let [passthrough, auto_unmask, nmi, zero_exit] = guests;
    let modes = [
        ("bare metal", bare_metal),
        ("passthrough", passthrough),
        ("auto-unmask", auto_unmask),
        ("NMI", nmi),
        ("zero-exit", zero_exit),
    ];
    report("x2APIC", &modes);

    assert_targets(&bare_metal, &passthrough, &nmi, STORE_LIST_AND_X2APIC);
    for (costs, exits_per_pmi, most, like) in [
        (auto_unmask, 1.0, 1.5, passthrough),
        (zero_exit, 0.0, 1.12, nmi),
    ] {
        assert_eq!(to_one_decimal(costs.per_pmi(exits)), exits_per_pmi);
        assert!(slowdown(&costs, &bare_metal) <= most);
        assert!(costs.per_exit(instructions) <= like.per_exit(instructions) + 1.0);
    }
}

/// Upstream intercepts the global registers of a guest that lacks any of the hardware's counters.
fn assert_targets_hold_with_hidden_counters(
    name: &str,
    processor: fn(Host) -> Host,
    flags: &str,
    accesses: HostAccesses,
) {
    let mediated = in_guest(processor(Host::mediated()), &format!("--pmu {flags}"));
    let flags = PASSTHROUGH_MODES.map(|mode| format!("{mode} {flags}"));
    let (bare_metal, [passthrough, nmi]) =
        bare_metal_and_guests(processor(Host::patched()), [&flags[0], &flags[1]]);
    let modes = [
        ("bare metal", bare_metal),
        ("mediated", mediated),
        ("passthrough", passthrough),
        ("NMI", nmi),
    ];
    report(name, &modes);

    assert_targets(&bare_metal, &passthrough, &nmi, accesses);
    assert_passed_through(&mediated, "counters");
    assert!(mediated.per_pmi(exits) > 2.0 * passthrough.per_pmi(exits));
}

#[test]
fn passthrough_meets_its_targets_on_ice_lake() {
    assert_targets_hold_with_hidden_counters("Ice Lake", Host::icelake, "", STORE_LIST);
}

#[test]
#[ignore = "a third processor: `cargo lab check-all slow-tests` runs it"]
fn passthrough_meets_its_targets_on_sapphire_rapids() {
    assert_targets_hold_with_hidden_counters("Sapphire", Host::sapphire_rapids, "", NO_ACCESSES);
}

#[test]
fn passthrough_meets_its_targets_with_a_subset() {
    assert_targets_hold_with_hidden_counters(
        "subset",
        Host::skylake,
        "--pmu-counters gp=2,fixed=1",
        STORE_LIST,
    );
}

#[test]
fn just_the_chosen_msrs_skip_exits() {
    const GROUPS: [&str; 2] = ["counters,globals,selectors", "none"];
    let flags = GROUPS.map(|groups| format!("--pmu-passthrough --pmu-msrs {groups}"));
    let (bare_metal, guests) = bare_metal_and_guests(Host::patched(), [&flags[0], &flags[1]]);
    let modes = [
        ("bare metal", bare_metal),
        ("all MSRs", guests[0]),
        ("no MSRs", guests[1]),
    ];
    report("groups", &modes);

    for (costs, groups) in guests.iter().zip(GROUPS) {
        assert_passed_through(costs, groups);
    }
}

#[test]
#[ignore = "a kernel of its own: `cargo lab check-all slow-tests` runs it"]
fn the_core_series_alone_meets_its_targets() {
    let flags = [
        "--pmu-passthrough",
        "--pmu-passthrough --pmu-counters gp=2,fixed=1",
    ];
    let (bare_metal, [all, subset]) = bare_metal_and_guests(Host::core(), flags);
    let modes = [
        ("bare metal", bare_metal),
        ("passthrough", all),
        ("subset", subset),
    ];
    report("core", &modes);

    for costs in [all, subset] {
        assert_eq!(to_one_decimal(costs.per_pmi(exits)), 2.0);
        assert_msr_accesses(&costs, STORE_LIST);
        assert!(slowdown(&costs, &bare_metal) <= 2.3);
        assert_passed_through(&costs, "counters,globals");
    }
}

/// Without the opt-in, the distro host's KVM is upstream's mediated vPMU.
fn assert_targets_hold_on_the_distro_host(
    name: &str,
    processor: fn(Host) -> Host,
    mut accesses: HostAccesses,
) {
    // The host runs with IBRS and the lab's guest without, so each exit and entry writes SPEC_CTRL.
    accesses.per_exit += 2.0;
    let flags = ["--pmu", "--pmu-passthrough", "--nmi-passthrough"];
    let (bare_metal, [mediated, passthrough, nmi]) =
        bare_metal_and_guests(processor(Host::distro()), flags);
    let modes = [
        ("bare metal", bare_metal),
        ("mediated", mediated),
        ("passthrough", passthrough),
        ("NMI", nmi),
    ];
    report(name, &modes);

    for (costs, exits_per_pmi) in [(passthrough, 2.0), (nmi, 1.0)] {
        assert_eq!(to_one_decimal(costs.per_pmi(exits)), exits_per_pmi);
        assert_msr_accesses(&costs, accesses);
        assert!(slowdown(&costs, &bare_metal) <= 2.3);
    }
}

#[test]
#[ignore = "a kernel of its own: `cargo lab check-all distro` runs it"]
fn passthrough_meets_its_targets_on_the_distro_host_with_skylake() {
    assert_targets_hold_on_the_distro_host("Skylake", Host::skylake, STORE_LIST);
}

#[test]
#[ignore = "a kernel of its own: `cargo lab check-all distro` runs it"]
fn passthrough_meets_its_targets_on_the_distro_host_with_ice_lake() {
    assert_targets_hold_on_the_distro_host("Ice Lake", Host::icelake, STORE_LIST);
}

#[test]
#[ignore = "a kernel of its own: `cargo lab check-all distro` runs it"]
fn passthrough_meets_its_targets_on_the_distro_host_with_sapphire_rapids() {
    assert_targets_hold_on_the_distro_host("Sapphire", Host::sapphire_rapids, NO_ACCESSES);
}

#[test]
fn the_meter_adds_two_exits_to_a_pmi_and_nothing_to_an_exit() {
    let flags = ["--pmu-passthrough", "--pmu-passthrough --meter 2>/dev/null"];
    let (bare_metal, [plain, metered]) = bare_metal_and_guests(Host::patched(), flags);
    let modes = [
        ("bare metal", bare_metal),
        ("passthrough", plain),
        ("metered", metered),
    ];
    report("The meter", &modes);
    assert_eq!(to_one_decimal(metered.per_pmi(exits)), 4.0);
    assert!(metered.exits.instructions * 100 <= plain.exits.instructions * 103);
}
