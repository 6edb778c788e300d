//! What observing costs, by the simulator's meter. The benchmarks' tests bound its instructions.

use tallyvm::{ObserverScope, Vm};
use tallyvm_guest_tests::pmu::meter::Reading;
use tallyvm_guest_tests::{Host, on_host};

use super::report_of;
use crate::library::{ask, shell_guest, start};

const BLOCKS: u64 = 1000;
/// It reads and writes each block.
const CALLS: u64 = 2 * BLOCKS;

/// The least of three leaves out the guest's background work.
fn cost_of_the_calls(vm: &Vm) -> [u64; 2] {
    let copy = |blocks| {
        let command = format!("dd if=/dev/zero of=/dev/null bs=1 count={blocks}");
        let readings = (0..3).map(|_| Reading::of(|| _ = ask(vm, &command)));
        readings
            .map(|it| [it.instructions, it.exits])
            .min()
            .unwrap()
    };
    let [few, many] = [1, BLOCKS + 1].map(copy);
    [0, 1].map(|index| (many[index].saturating_sub(few[index]) + CALLS / 2) / CALLS)
}

#[test]
fn a_traced_call_takes_one_exit_and_none_is_left_after_detaching() {
    check_exits(Host::emulated());
    check_exits(Host::patched());
}

fn check_exits(host: Host) {
    on_host(host.cpus(1).lab_only(), || {
        let vm = start(shell_guest());
        // The guest is still tidying up after its boot.
        ask(&vm, "sleep 0.1");
        let [plain, _] = cost_of_the_calls(&vm);
        vm.observe(ObserverScope::Syscalls).unwrap();
        assert_eq!(cost_of_the_calls(&vm)[1], 1);

        vm.observe(ObserverScope::Samples).unwrap();
        assert_eq!(cost_of_the_calls(&vm)[1], 0);
        assert!(
            report_of(&vm)
                .processes
                .iter()
                .all(|it| it.syscall_count == 0)
        );

        vm.stop_observing().unwrap();
        let [detached, exits] = cost_of_the_calls(&vm);
        assert_eq!((exits, vm.observed().unwrap()), (0, None));
        // A command's own start varies by a quarter of what its calls cost.
        assert!(detached < plain * 3 / 2, "{detached}, {plain}");
    });
}
