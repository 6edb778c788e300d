//! `tallyvm run --stats` and `--meter`.

use tallyvm::pmu::Metered;
use tallyvm::{Result, Vcpu, Vm};

use crate::notify::notify;
use crate::remedy::describe;

/// Prints a line for each vCPU, with KVM's own name for each count. Without `each_vcpu`, it prints
/// only the totals of a machine that is metered.
pub fn print(vm: &Vm, each_vcpu: bool) -> Result<()> {
    let metered = vm.metered()?;
    if each_vcpu {
        for (index, vcpu) in vm.vcpus().iter().enumerate() {
            let text = line(vm, vcpu).unwrap_or_else(|error| describe(&error));
            notify(format!("vcpu{index}: {text}"));
        }
    } else if let Some(totals) = metered {
        notify(totals.named().map(pair).join(" "));
    }
    Ok(())
}

fn line(vm: &Vm, vcpu: &Vcpu) -> Result<String> {
    let metered = vcpu.metered()?.into_iter().flat_map(Metered::named);
    let counts = vcpu.statistics().read()?.named();
    let counts = counts
        .chain(vcpu.statistics().read_optional()?)
        .chain(metered);
    let pairs = counts.map(|(name, count)| match name {
        // KVM then sees only the PMIs during which the guest happens to exit.
        "nmi_direct_pmis" if vm.pmu_plan().passes_lvtpc_through() => format!("{name}=unknown"),
        _ => pair((name, count)),
    });
    Ok(Vec::from_iter(pairs).join(" "))
}

fn pair((name, count): (&str, u64)) -> String {
    format!("{name}={count}")
}
