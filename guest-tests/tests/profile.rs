//! The lab's profiler counts exactly, and names each kernel's functions.

use std::{fs, io};

use tallyvm_guest_tests::pmu::cost::EXITS;
use tallyvm_lab::{HostKind, Lab, Run};

#[test]
fn exits_are_counted_in_the_guests_loop_and_in_the_hosts_handler() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut run = Run::new("tallyvm run --pmu --pin 1 -- pmu-profile exits".split(' '));
    run.host = HostKind::Mediated;
    run.files.push(env!("CARGO_BIN_EXE_pmu-profile").into());
    run.profile = Some(file.path().into());
    let lab = Lab::from_env().unwrap();
    let outcome = lab.run(&run, &mut io::stdout(), &mut io::stderr());
    assert_eq!(outcome.unwrap().code, 0);

    let profile = fs::read_to_string(file).unwrap();
    let count = |function| {
        let line = profile.lines().find_map(|it| it.strip_suffix(function));
        line.expect(function).trim().parse::<u64>().unwrap()
    };
    // The loop has four instructions, and the one that exits does not retire.
    assert_eq!(count("guest [user mode]") / EXITS, 3, "{profile}");
    assert_eq!(count("host  kvm_emulate_cpuid") % EXITS, 0, "{profile}");
}
