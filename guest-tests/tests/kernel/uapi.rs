//! The capability and the ioctls behave as the series documents them.

use std::io;

use kvm_ioctls::{Kvm, VmFd};
use tallyvm_vpmu::uapi::{self, KVM_PMU_PASSTHROUGH_ENABLE as ENABLE, PassthroughConfig};
use tallyvm_vpmu::{Counts, Error, Host, Mode, Plan, Request};
use vmm_sys_util::ioctl::ioctl_with_ref;

use crate::bare_vm::{BareVm, Options};
use crate::guest::{Mailbox, arm_with, count};
use crate::{Outcome, ensure, ensure_eq};

fn plan(kvm: &Kvm, mode: Mode) -> Plan {
    Host::probe(kvm).plan(&Request::new(mode)).unwrap()
}

pub fn new_vm() -> VmFd {
    let vm = Kvm::new().unwrap().create_vm().unwrap();
    vm.create_irq_chip().unwrap();
    vm
}

/// The error with which a new VM refuses `flags`, having checked what is then in force.
pub fn refusal(flags: u32) -> Option<i32> {
    let vm = new_vm();
    let error = PassthroughConfig::new(flags).set(&vm).err();
    let in_force = PassthroughConfig::get(&vm).unwrap().flags;
    assert_eq!(in_force, if error.is_some() { 0 } else { flags });
    error?.raw_os_error()
}

fn flags(vm: &VmFd) -> u32 {
    PassthroughConfig::get(vm).unwrap().flags
}

#[track_caller]
fn assert_invalid(result: io::Result<()>) {
    assert_eq!(result.unwrap_err().raw_os_error(), Some(libc::EINVAL));
}

pub fn configuration_is_validated_and_read_back() -> Outcome {
    let kvm = Kvm::new().unwrap();
    let supported = uapi::supported_flags(&kvm);
    assert_eq!(supported & ENABLE, ENABLE);
    let vm = kvm.create_vm().unwrap();
    vm.create_irq_chip().unwrap();
    assert_eq!(
        PassthroughConfig::get(&vm).unwrap(),
        PassthroughConfig::new(0)
    );

    for unknown in (0..32)
        .map(|bit| 1 << bit)
        .filter(|flag| flag & supported == 0)
    {
        assert_invalid(PassthroughConfig::new(ENABLE | unknown).set(&vm));
    }
    for size in [0, 63, 65] {
        let mut config = PassthroughConfig::new(ENABLE);
        config.size = size;
        assert_invalid(config.set(&vm));
    }
    for reserved in 2..16 {
        let mut words = [0_u32; 16];
        (words[0], words[1], words[reserved]) = (64, ENABLE, 1);
        // SAFETY: `words` has the size that the request encodes, and the kernel only reads it.
        let result = unsafe { ioctl_with_ref(&vm, uapi::KVM_SET_PMU_PASSTHROUGH, &words) };
        assert_eq!(result, -1);
        assert_invalid(Err(io::Error::last_os_error()));
    }
    assert_eq!(flags(&vm), 0);

    for wanted in [ENABLE, 0, ENABLE] {
        PassthroughConfig::new(wanted).set(&vm).unwrap();
        assert_eq!(flags(&vm), wanted);
    }
    vm.create_vcpu(0).unwrap();
    assert_invalid(PassthroughConfig::new(0).set(&vm));
    ensure(flags(&vm) == ENABLE, "the configuration was lost")
}

pub fn each_flag_needs_passthrough_enabled() -> Outcome {
    let flags = [
        uapi::KVM_PMU_PASSTHROUGH_SUBSET,
        uapi::KVM_PMU_PASSTHROUGH_TRAP_COUNTERS,
        uapi::KVM_PMU_PASSTHROUGH_TRAP_GLOBALS,
        uapi::KVM_PMU_PASSTHROUGH_SELECTORS,
        uapi::KVM_PMU_PASSTHROUGH_LBR,
    ];
    for flag in flags {
        ensure_eq(refusal(flag), Some(libc::EINVAL), "a flag alone")?;
    }
    flags[..3]
        .iter()
        .try_for_each(|flag| ensure_eq(refusal(ENABLE | flag), None, "a flag that any host has"))
}

pub fn a_vm_without_a_pmu_has_no_passthrough() -> Outcome {
    let kvm = Kvm::new().unwrap();
    let disabled = kvm.create_vm().unwrap();
    plan(&kvm, Mode::Off).configure_vm(&disabled).unwrap();
    assert_invalid(PassthroughConfig::new(ENABLE).set(&disabled));

    let passthrough = plan(&kvm, Mode::Passthrough);
    let without_apic = kvm.create_vm().unwrap();
    passthrough.configure_vm(&without_apic).unwrap();
    let vcpu = passthrough.create_vcpu(&without_apic, 0);
    ensure(matches!(vcpu, Err(Error::Withdrawn)), format!("{vcpu:?}"))
}

const EXITS: u64 = 1000;

fn counts_after_many_exits(mode: Mode) -> Counts {
    extern "C" fn exit_often(_: &Mailbox) {
        arm_with(0);
        count(1, EXITS, 1);
    }
    let options = Options {
        mode,
        ..Options::passthrough(0)
    };
    let mut vm = BareVm::start(options, exit_often);
    vm.finish().unwrap();
    let counts = vm.counts();
    assert!(counts.exits >= EXITS, "{counts:?}");
    counts
}

pub fn only_a_vm_that_opts_in_defers_the_switch() -> Outcome {
    let stock = counts_after_many_exits(Mode::Kvm);
    let deferred = counts_after_many_exits(Mode::Passthrough);
    ensure(
        stock.pmu_loads + stock.pmu_fallbacks == 0,
        format!("{stock:?}"),
    )?;
    ensure(
        (1..EXITS / 10).contains(&deferred.pmu_loads),
        format!("{deferred:?}"),
    )
}
