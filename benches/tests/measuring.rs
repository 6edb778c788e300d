//! The runner measures natively on a simulated host, and from outside through the lab.

use std::fs;
use std::path::Path;
use std::process::Command;

use tallyvm_bench::figure::Quantity;
use tallyvm_bench::mode::Mode;
use tallyvm_bench::results::{Outcome, Results};
use tallyvm_guest_tests::{Host, Ran, on_host, sh};

fn median(results: &Results, name: &str, mode: Mode, row: &str, quantity: Quantity) -> f64 {
    median_in(results, name, mode, ("", row), quantity)
}

/// `table` is a part of its title.
fn median_in(
    results: &Results,
    name: &str,
    mode: Mode,
    (table, row): (&str, &str),
    quantity: Quantity,
) -> f64 {
    let mut chosen = results.chosen().into_iter().map(|(_, it)| it);
    let measurement = chosen.find(|it| it.benchmark == name && it.mode == mode);
    let Outcome::Figures(figures) = &measurement.unwrap().outcome else {
        panic!("{measurement:?}");
    };
    let figure = figures
        .iter()
        .find(|it| it.table.contains(table) && it.row == row)
        .expect(row);
    figure.values[&quantity].median
}

#[test]
fn a_host_measures_its_own_modes_and_names_the_settings_for_the_others() {
    let natively = || {
        let report = sh("bench-runner --native --out boot.json msr").succeeds();
        (report, fs::read_to_string("boot.json").unwrap())
    };
    let (report, emulated) = on_host(Host::emulated().lab_only(), natively);
    let (_, mediated) = on_host(Host::mediated().lab_only(), natively);

    for advice in [
        "mediated needs another host setting",
        "enable_mediated_pmu=1",
    ] {
        assert!(report.contains(advice), "{report}");
    }
    let [emulated, mediated] =
        [emulated, mediated].map(|json| Results::from_json(json.as_bytes()).unwrap());
    let both = emulated.merge(mediated).unwrap();
    let read = |mode, quantity| median(&both, "msr", mode, "read PMC", quantity);
    let modes = [Mode::BareMetal, Mode::Mediated, Mode::Emulated];
    assert_eq!(modes.map(|mode| read(mode, Quantity::Exits)), [0., 0., 1.]);
    for time in [Quantity::Cycles, Quantity::Nanoseconds] {
        assert!(modes.iter().all(|mode| read(*mode, time) > 0.));
    }
}

/// Runs the runner here, and returns its report and its results.
fn in_the_lab(arguments: &str) -> (String, Results) {
    let directory = tempfile::tempdir().unwrap();
    let mut runner = Command::new(env!("CARGO_BIN_EXE_bench-runner"));
    runner.args(["--lab", "--out", "lab.json"]);
    let ran = Ran::of(runner.args(arguments.split(' ')).current_dir(&directory));
    assert!(ran.stderr.contains("bench: [1/"), "{ran:#?}");
    let report = ran.succeeds();
    let file = Path::join(directory.path(), "lab.json");
    (report, Results::read(&file).unwrap())
}

#[test]
fn the_lab_gives_counts_and_calls_them_simulated() {
    let (report, results) = in_the_lab("pmi exit latency switch lbr --mode pmu-passthrough");
    let mut titles = report.lines().filter(|line| line.starts_with("## "));
    assert!(titles.all(|title| title.ends_with("(simulated)")));
    assert!(!report.contains("nanoseconds"), "{report}");

    let of = |name, row, quantity| median(&results, name, Mode::PmuPassthrough, row, quantity);
    assert_eq!(of("pmi", "period 100", Quantity::Exits).round(), 2.);
    assert_eq!(of("exit", "CPUID", Quantity::Exits).round(), 1.);
    assert_eq!(of("switch", "counting", Quantity::Exits), 1.);
    assert!(of("lbr", "stat", Quantity::Branches) > of("lbr", "getppid", Quantity::Branches));
    let whole_pmi = of("pmi", "period 100", Quantity::Instructions);
    assert!(of("pmi", "period 100", Quantity::ModelledCycles) > 3. * whole_pmi);
    assert!(report.contains("a model's estimates"), "{report}");
    let latency = of("latency", "median", Quantity::Cycles);
    assert!((whole_pmi / 10.0..whole_pmi).contains(&latency), "{report}");
}

#[test]
fn perf_finds_the_call_trees_shares_and_profiles_nginx() {
    let (report, results) = in_the_lab("call-tree nginx --mode nmi-passthrough");
    let of = |name, row, quantity| median(&results, name, Mode::NmiPassthrough, row, quantity);
    for (row, expected) in [
        ("a (30%)", 30.),
        ("aa (10%)", 10.),
        ("b (40%)", 40.),
        ("bb (30%)", 30.),
        ("bbb (10%)", 10.),
        ("c (30%)", 30.),
    ] {
        let share = of("call-tree", row, Quantity::Percent);
        assert!((share - expected).abs() <= 2., "{report}");
    }
    assert!(of("nginx", "perf record", Quantity::MsrAccesses) > 0.);
}

#[test]
fn watching_a_guest_stays_within_its_budget() {
    let (report, results) = in_the_lab("observer");
    for (mode, limit) in [(Mode::Emulated, 4500.), (Mode::PmuPassthrough, 1500.)] {
        let added =
            |table, row, quantity| median_in(&results, "observer", mode, (table, row), quantity);
        let traced = added("tracing", "system call", Quantity::Instructions);
        assert!((100.0..=limit).contains(&traced), "{report}");
        let sampled = added("sampling", "arithmetic", Quantity::Percent);
        assert!(sampled > 0. && sampled < 0.2, "{report}");
    }
}
