//! Tells of the instructions that the emulator filter has met.

use tallyvm::{EmulatorFilter, Vm};

/// A refusal that has ended the machine is left out, since that is its error.
pub fn messages(vm: &Vm) -> Vec<String> {
    let verb = match vm.machine().emulator_filter {
        EmulatorFilter::Count => "would refuse",
        _ => "has refused",
    };
    let refusals = vm.emulator_refusals().into_iter();
    let survived = refusals.filter(|it| !it.has_ended_the_machine);
    let describe = |it| format!("the filter for KVM's emulator {verb} the guest's {it}");
    survived.map(describe).collect()
}
