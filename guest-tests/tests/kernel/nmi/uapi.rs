//! Who may ask for NMI passthrough, and what the host says of itself.

use std::fs;

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};
use kvm_ioctls::Kvm;
use tallyvm_vpmu::uapi::{
    KVM_PMU_PASSTHROUGH_ENABLE as ENABLE, KVM_PMU_PASSTHROUGH_NMI as NMI,
    KVM_PMU_PASSTHROUGH_NMI_ON_DEMAND as ON_DEMAND, PassthroughConfig, supported_flags,
};

use super::hooks::with_a_veto;
use super::sampling::sample;
use super::{ensure_armed, start};
use crate::Outcome;
use crate::uapi::{new_vm, refusal};

const PARAMETERS: &str = "/sys/module/kvm/parameters";

fn parameter(name: &str) -> String {
    fs::read_to_string(format!("{PARAMETERS}/{name}")).unwrap()
}

/// The capability tells of the hardware alone, and plain passthrough needs nothing more.
#[track_caller]
fn assert_nmi_is_refused(errno: i32) {
    assert_eq!(refusal(ENABLE | NMI), Some(errno));
    assert_eq!(refusal(ENABLE | NMI | ON_DEMAND), Some(errno));
    assert_eq!(refusal(ENABLE), None);
    let modes = ENABLE | NMI | ON_DEMAND;
    assert_eq!(supported_flags(&Kvm::new().unwrap()) & modes, modes);
}

pub fn each_flag_needs_the_one_before() -> Outcome {
    for flags in [NMI, ON_DEMAND, NMI | ON_DEMAND, ENABLE | ON_DEMAND] {
        assert_eq!(refusal(flags), Some(libc::EINVAL), "{flags:#b}");
    }
    for flags in [ENABLE | NMI, ENABLE | NMI | ON_DEMAND] {
        assert_eq!(refusal(flags), None, "{flags:#b}");
    }
    Ok(())
}

pub fn consent_governs_only_new_vms() -> Outcome {
    let allow = |value| fs::write(format!("{PARAMETERS}/allow_nmi_passthrough"), value).unwrap();
    let mut vm = start(sample);
    allow("N");
    let outcome = ensure_armed(&vm, true, "after the consent was withdrawn").and(vm.finish());
    assert_nmi_is_refused(libc::EPERM);
    allow("Y");
    outcome
}

pub fn a_guest_cannot_have_vmx_too() -> Outcome {
    const VMX: u32 = 1 << 5;
    // Each pair is the index and the features of an entry for leaf 1. KVM goes by index 0.
    let refusal = |flags, leaves: &[(u32, u32)]| {
        let vm = new_vm();
        PassthroughConfig::new(flags).set(&vm).unwrap();
        let entry = |&(index, ecx)| kvm_cpuid_entry2 {
            function: 1,
            index,
            flags: index * KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            ecx,
            ..Default::default()
        };
        let cpuid = CpuId::from_entries(&Vec::from_iter(leaves.iter().map(entry))).unwrap();
        let result = vm.create_vcpu(0).unwrap().set_cpuid2(&cpuid);
        result.err().map(|error| error.errno())
    };
    for leaves in [&[(0, VMX)][..], &[(1, 0), (0, VMX)]] {
        assert_eq!(
            refusal(ENABLE | NMI, leaves),
            Some(libc::EINVAL),
            "{leaves:?}"
        );
        assert_eq!(refusal(ENABLE, leaves), None);
    }
    assert_eq!(refusal(ENABLE | NMI, &[(0, 0)]), None);
    Ok(())
}

#[track_caller]
pub fn assert_fitness(cpus: &str, veto: &str) {
    assert_eq!(parameter("nmi_passthrough_cpus"), format!("{cpus}\n"));
    assert_eq!(parameter("nmi_passthrough_veto"), format!("{veto}\n"));
    if cpus.is_empty() {
        assert_nmi_is_refused(libc::EOPNOTSUPP);
    }
}

pub fn a_veto_leaves_no_cpu() -> Outcome {
    with_a_veto(|| assert_fitness("", "lab_veto"));
    assert_fitness("1", "");
    Ok(())
}
