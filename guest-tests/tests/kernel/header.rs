//! `tallyvm_vpmu::uapi` and `tallyvm_nmi::hypercall` agree with the patched kernel's own headers.

use std::fmt::Write;
use std::fs;
use std::mem::offset_of;
use std::process::Command;

use tallyvm_lab::{Lab, Variant};
use tallyvm_nmi::hypercall;
use tallyvm_vpmu::uapi::*;

#[test]
fn rust_definitions_match_the_patched_header() {
    const CONFIG: &str = "struct kvm_pmu_passthrough";
    let layout = [
        (format!("sizeof({CONFIG})"), size_of::<PassthroughConfig>()),
        (
            format!("_Alignof({CONFIG})"),
            align_of::<PassthroughConfig>(),
        ),
        (
            format!("offsetof({CONFIG}, size)"),
            offset_of!(PassthroughConfig, size),
        ),
        (
            format!("offsetof({CONFIG}, flags)"),
            offset_of!(PassthroughConfig, flags),
        ),
        (format!("offsetof({CONFIG}, reserved)"), 8),
    ];
    let constants = [
        ("KVM_CAP_PMU_PASSTHROUGH", KVM_CAP_PMU_PASSTHROUGH.into()),
        (
            "KVM_PMU_PASSTHROUGH_ENABLE",
            KVM_PMU_PASSTHROUGH_ENABLE.into(),
        ),
        ("KVM_PMU_PASSTHROUGH_NMI", KVM_PMU_PASSTHROUGH_NMI.into()),
        (
            "KVM_PMU_PASSTHROUGH_NMI_ON_DEMAND",
            KVM_PMU_PASSTHROUGH_NMI_ON_DEMAND.into(),
        ),
        (
            "KVM_PMU_PASSTHROUGH_SUBSET",
            KVM_PMU_PASSTHROUGH_SUBSET.into(),
        ),
        (
            "KVM_PMU_PASSTHROUGH_TRAP_COUNTERS",
            KVM_PMU_PASSTHROUGH_TRAP_COUNTERS.into(),
        ),
        (
            "KVM_PMU_PASSTHROUGH_TRAP_GLOBALS",
            KVM_PMU_PASSTHROUGH_TRAP_GLOBALS.into(),
        ),
        (
            "KVM_PMU_PASSTHROUGH_SELECTORS",
            KVM_PMU_PASSTHROUGH_SELECTORS.into(),
        ),
        ("KVM_PMU_PASSTHROUGH_LBR", KVM_PMU_PASSTHROUGH_LBR.into()),
        (
            "KVM_PMU_PASSTHROUGH_AUTO_UNMASK",
            KVM_PMU_PASSTHROUGH_AUTO_UNMASK.into(),
        ),
        (
            "KVM_PMU_PASSTHROUGH_LVTPC",
            KVM_PMU_PASSTHROUGH_LVTPC.into(),
        ),
        (
            "KVM_PMU_PASSTHROUGH_TOPDOWN",
            KVM_PMU_PASSTHROUGH_TOPDOWN.into(),
        ),
        ("MSR_KVM_PMI_AUTO_UNMASK", MSR_KVM_PMI_AUTO_UNMASK.into()),
        (
            "KVM_PMU_PASSTHROUGH_METER",
            KVM_PMU_PASSTHROUGH_METER.into(),
        ),
        ("KVM_CAP_X86_WATCH", KVM_CAP_X86_WATCH.into()),
        ("KVM_CAP_SPIN_BOOST", KVM_CAP_SPIN_BOOST.into()),
        (
            "KVM_CAP_X86_EMULATOR_FILTER",
            KVM_CAP_X86_EMULATOR_FILTER.into(),
        ),
        (
            "KVM_FEATURE_PMI_AUTO_UNMASK",
            KVM_FEATURE_PMI_AUTO_UNMASK.into(),
        ),
        ("KVM_HC_NMI_PASSTHROUGH_START", hypercall::START),
        ("KVM_HC_NMI_PASSTHROUGH_STOP", hypercall::STOP),
        ("KVM_HC_UNKNOWN_NMI", hypercall::UNKNOWN_NMI),
        (
            "KVM_FEATURE_HC_UNKNOWN_NMI",
            hypercall::FEATURE_UNKNOWN_NMI.into(),
        ),
        ("KVM_SET_PMU_PASSTHROUGH", KVM_SET_PMU_PASSTHROUGH),
        ("KVM_GET_PMU_PASSTHROUGH", KVM_GET_PMU_PASSTHROUGH),
    ];
    let layout = layout
        .iter()
        .map(|(name, value)| (name.as_str(), *value as u64));
    let mut source = String::new();
    for header in ["stddef.h", "linux/kvm.h", "linux/kvm_para.h"] {
        writeln!(source, "#include <{header}>").unwrap();
    }
    for (name, value) in layout.chain(constants) {
        writeln!(source, r#"_Static_assert({name} == {value}UL, "{name}");"#).unwrap();
    }

    // The tree's headers are not yet exported, so stand in for what exporting would strip.
    let scratch = tempfile::tempdir().unwrap();
    fs::create_dir(scratch.path().join("linux")).unwrap();
    for header in ["linux/compiler.h", "linux/compiler_types.h"] {
        fs::write(scratch.path().join(header), "#define __user\n").unwrap();
    }
    fs::write(scratch.path().join("check.c"), source).unwrap();

    let linux = Lab::from_env()
        .unwrap()
        .linux_source(Variant::Patched)
        .unwrap();
    let compiler = Command::new("gcc")
        .args(["-fsyntax-only", "-D__EXPORTED_HEADERS__", "-I."])
        .args(["-I".into(), linux.join("include/uapi")])
        .args(["-I".into(), linux.join("arch/x86/include/uapi")])
        .arg("check.c")
        .current_dir(&scratch)
        .output()
        .unwrap();
    assert!(
        compiler.status.success(),
        "{}",
        String::from_utf8_lossy(&compiler.stderr)
    );
}
