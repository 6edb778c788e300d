//! What KVM holds of a machine, for a snapshot.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::compatibility::{self, MSR_ARCH_CAPABILITIES};
use super::xsave::{self, ExtraWords};
use crate::error::{Context, Error, Result};
use tallyvm_vpmu::{Plan, Registers};

const MSR_TSC_DEADLINE: u32 = 0x6e0;
/// KVM's list leaves the MTRRs out.
const MTRRS: [std::ops::RangeInclusive<u32>; 5] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    0x2ff..=0x2ff,
];

/// `KVM_X86_REG_KVM(KVM_REG_GUEST_SSP)`: the shadow-stack pointer, which is no MSR.
const GUEST_SSP: u64 = KVM_REG_X86 | KVM_REG_SIZE_U64 | 3 << 32;
const STRUCTURED_FEATURES: u32 = 7;
const ECX_SHADOW_STACK: u32 = 1 << 7;

/// A host's clock is calibrated anew at each boot. KVM itself overlooks this much.
const TSC_TOLERANCE_PPM: u32 = 250;

/// What all of a machine's vCPUs are.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Processor {
    /// Before the topology is filled in.
    cpuid: Vec<kvm_cpuid_entry2>,
    /// Those that are not the PMU's, in the order in which to set them.
    msrs: Vec<u32>,
    tsc_khz: Option<u32>,
    /// This belongs to the host, so it is never taken from a file.
    #[serde(skip)]
    extra_xsave: ExtraWords,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct VcpuState {
    activity: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended: Box<kvm_xsave>,
    /// What does not fit in `extended`: the rest of AMX's tiles.
    #[serde(default)]
    extended_rest: Vec<u32>,
    extended_control: kvm_xcrs,
    #[serde(default)]
    shadow_stack_pointer: Option<u64>,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    msrs: Registers,
    events: kvm_vcpu_events,
    pub pmu: Registers,
}

#[derive(Deserialize, Serialize)]
pub struct ChipState {
    /// The two PICs and the I/O APIC.
    chips: [kvm_irqchip; 3],
    clock: kvm_clock_data,
    #[serde(default)]
    pit: Option<kvm_pit_state2>,
}

impl Processor {
    pub fn describe(kvm: &Kvm, cpuid: &CpuId, vcpus: &[VcpuFd]) -> Result<Self> {
        let listed = kvm.get_msr_index_list().context("ask KVM for its MSRs")?;
        let all = listed
            .as_slice()
            .iter()
            .copied()
            .chain(MTRRS.into_iter().flatten());
        let mut msrs = Vec::from_iter(all.filter(|&index| !Plan::saves_msr(index)));
        // It is taken against the TSC, so that must be set first.
        msrs.sort_by_key(|&index| index == MSR_TSC_DEADLINE);
        Ok(Self {
            cpuid: cpuid.as_slice().into(),
            msrs,
            tsc_khz: vcpus.first().and_then(|vcpu| vcpu.get_tsc_khz().ok()),
            extra_xsave: ExtraWords::of_host(kvm),
        })
    }

    pub fn cpuid(&self) -> Result<CpuId> {
        CpuId::from_entries(&self.cpuid)
            .map_err(io::Error::other)
            .context("build a vCPU's CPUID")
    }

    /// Says what a guest that has seen this processor would miss on one with the `offered` CPUID.
    pub fn check(&self, offered: &CpuId) -> Result<(), String> {
        compatibility::check_cpuid(&self.cpuid, offered.as_slice())
    }

    /// A snapshot's processor, for a clone whose vCPUs have been made in `vm`.
    pub fn in_vm(&self, vm: &VmFd) -> Self {
        Self {
            extra_xsave: ExtraWords::of_vm(vm),
            ..self.clone()
        }
    }

    pub fn tsc_khz(&self) -> Option<u32> {
        self.tsc_khz
    }

    fn has_shadow_stack(&self) -> bool {
        self.cpuid.iter().any(|entry| {
            entry.function == STRUCTURED_FEATURES
                && entry.index == 0
                && entry.ecx & ECX_SHADOW_STACK != 0
        })
    }

    pub fn restore_tsc_rate(&self, vcpu: &VcpuFd) -> Result<(), String> {
        let (Some(had), Ok(has)) = (self.tsc_khz, vcpu.get_tsc_khz()) else {
            return Ok(());
        };
        if had.abs_diff(has) <= has / (1_000_000 / TSC_TOLERANCE_PPM) {
            return Ok(());
        }
        vcpu.set_tsc_khz(had).map_err(|_| {
            format!("its TSC ran at {had} kHz, to which this host cannot scale its own {has} kHz")
        })
    }
}

impl VcpuState {
    /// On the vCPU's own thread, where an emulated PMU's branch records are.
    pub fn save(vcpu: &VcpuFd, processor: &Processor, plan: &Plan) -> Result<Self> {
        const SAVE: &str = "read a vCPU's state";
        // This one goes first, for it acts on a pending INIT or start-up interrupt.
        let activity = vcpu.get_mp_state().context(SAVE)?;
        let (extended, extended_rest) = xsave::read(vcpu, processor.extra_xsave).context(SAVE)?;
        let mut shadow_stack_pointer = None;
        if processor.has_shadow_stack() {
            let mut bytes = [0; 8];
            vcpu.get_one_reg(GUEST_SSP, &mut bytes).context(SAVE)?;
            shadow_stack_pointer = Some(u64::from_ne_bytes(bytes));
        }
        Ok(Self {
            activity,
            general: vcpu.get_regs().context(SAVE)?,
            special: vcpu.get_sregs().context(SAVE)?,
            extended,
            extended_rest,
            extended_control: vcpu.get_xcrs().context(SAVE)?,
            shadow_stack_pointer,
            debug: vcpu.get_debug_regs().context(SAVE)?,
            // A timer that expires between these two then fires twice, which is better than never.
            msrs: Registers::read(vcpu, &processor.msrs)?,
            apic: vcpu.get_lapic().context(SAVE)?,
            pmu: plan.save(vcpu)?,
            events: vcpu.get_vcpu_events().context(SAVE)?,
        })
    }

    /// All but the PMU. Each step needs those before it, or would be undone by them.
    pub fn restore(&self, vcpu: &VcpuFd, processor: &Processor) -> Result<()> {
        const RESTORE: &str = "set a vCPU's state";
        self.check_arch_capabilities(vcpu)?;
        vcpu.set_mp_state(self.activity).context(RESTORE)?;
        vcpu.set_regs(&self.general).context(RESTORE)?;
        vcpu.set_sregs(&self.special).context(RESTORE)?;
        xsave::write(
            vcpu,
            processor.extra_xsave,
            &self.extended,
            &self.extended_rest,
        )
        .context(RESTORE)?;
        vcpu.set_xcrs(&self.extended_control).context(RESTORE)?;
        vcpu.set_debug_regs(&self.debug).context(RESTORE)?;
        vcpu.set_lapic(&self.apic).context(RESTORE)?;
        self.msrs.write(vcpu)?;
        if let Some(pointer) = self.shadow_stack_pointer {
            vcpu.set_one_reg(GUEST_SSP, &pointer.to_ne_bytes())
                .context(RESTORE)?;
        }
        // Tells the guest's watchdogs that it was held up. Without kvmclock it has no effect.
        _ = vcpu.kvmclock_ctrl();
        vcpu.set_vcpu_events(&self.events).context(RESTORE)
    }

    /// A new vCPU has this host's value, until the saved one is written over it.
    fn check_arch_capabilities(&self, new_vcpu: &VcpuFd) -> Result<()> {
        let value_in = |registers: &Registers| {
            let mut values = registers.0.iter();
            let found = values.find(|(index, _)| *index == MSR_ARCH_CAPABILITIES);
            found.map_or(0, |(_, value)| *value)
        };
        let offered = Registers::read(new_vcpu, &[MSR_ARCH_CAPABILITIES])?;
        compatibility::check_arch_capabilities(value_in(&self.msrs), value_in(&offered))
            .map_err(Error::Config)
    }
}

impl ChipState {
    pub fn save(vm: &VmFd) -> Result<Self> {
        let ids = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        let mut chips = ids.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        chips
            .iter_mut()
            .try_for_each(|chip| vm.get_irqchip(chip))
            .context("read the interrupt controllers")?;
        let clock = vm.get_clock().context("read the guest's clock")?;
        let pit = match vm.get_pit2() {
            Ok(pit) => Some(pit),
            // The chipset has none, or the host's kernel knows of none.
            Err(error) if matches!(error.errno(), libc::ENXIO | libc::ENOTTY) => None,
            Err(error) => return Err(error).context("read the PIT"),
        };
        Ok(Self { chips, clock, pit })
    }

    /// KVM notes the time of day only on a host whose own clock is the TSC.
    pub fn knows_time_of_day(&self) -> bool {
        self.clock.flags & KVM_CLOCK_REALTIME != 0
    }

    /// The vCPUs must be restored already.
    pub fn restore(&self, vm: &VmFd, advances_clock: bool) -> Result<()> {
        self.chips
            .iter()
            .try_for_each(|chip| vm.set_irqchip(chip))
            .context("set the interrupt controllers")?;
        if let Some(pit) = &self.pit {
            vm.set_pit2(pit).context("set the PIT")?;
        }
        let flags = if advances_clock {
            KVM_CLOCK_REALTIME
        } else {
            0
        };
        let clock = kvm_clock_data {
            flags,
            ..self.clock
        };
        vm.set_clock(&clock).context("set the guest's clock")
    }
}
