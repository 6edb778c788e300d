//! The series' own KVM selftests, which are also the tests of nested guests.

use tallyvm_lab::{HostKind, Lab, Run};

const CORE: &str = "pmu_passthrough_test";

/// The selftest's exit code and output, after `setup`.
fn run_on(host: HostKind, name: &str, setup: &str) -> (u8, String) {
    let lab = Lab::from_env().unwrap();
    let script = format!("{setup}\n./{name} 2>&1");
    let mut run = Run::new(["sh", "-e", "-c", &script]);
    run.host = host;
    let program = match name {
        CORE => lab.passthrough_selftest(),
        _ => lab.optional_selftest(name),
    };
    run.files.push(program.unwrap());
    let mut output = Vec::new();
    let outcome = lab.run(&run, &mut output, &mut std::io::stderr()).unwrap();
    (outcome.code, String::from_utf8(output).unwrap())
}

#[test]
#[ignore = "builds the selftests: `cargo lab check-all slow-tests` runs it"]
fn those_of_the_optional_series_pass() {
    for name in [
        "emulator_filter_test",
        "meter_test",
        "spin_boost_test",
        "watch_test",
    ] {
        let (code, output) = run_on(HostKind::Patched, name, "");
        print!("{output}");
        assert!(code == 0 && !output.contains("skip"), "{name}: {output}");
    }
}

#[test]
#[ignore = "a kernel of its own: `cargo lab check-all slow-tests` runs it"]
fn passes_with_the_core_alone_and_with_every_series() {
    for host in [HostKind::Core, HostKind::Patched] {
        let (code, output) = run_on(host, CORE, "");
        assert!(code == 0 && !output.contains("skip"), "{host:?}: {output}");
    }
}

#[test]
#[ignore = "builds the selftests: `cargo lab check-all slow-tests` runs it"]
fn fails_without_each_mechanism() {
    for (name, mechanism, symptom) in [
        (CORE, "nested_global_ctrl", "L2 has PERF_GLOBAL_CTRL"),
        (CORE, "hidden_scrub", "Counter 1 holds"),
        (CORE, "nested_controls", "GLOBAL_CTRL) != L2_GLOBAL_CTRL"),
        (CORE, "nested_rdpmc", "L1 asked for RDPMC to exit"),
        ("meter_test", "nested_global_ctrl", "Metered"),
        ("meter_test", "meter_reserve", "Metered"),
        ("spin_boost_test", "lag_cost", "has cut the neighbor"),
    ] {
        let setup = format!("echo 1 >/sys/module/lab_switches/parameters/without_{mechanism}");
        let (code, output) = run_on(HostKind::Switchable, name, &setup);
        assert!(
            code != 0 && output.contains(symptom),
            "{mechanism}: {output}"
        );
    }
}
