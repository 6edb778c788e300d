//! What KVM holds of a machine, for a snapshot.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::pmu::{Plan, Registers};

const MSR_TSC_DEADLINE: u32 = 0x6e0;
/// KVM's list leaves the MTRRs out.
const MTRRS: [std::ops::RangeInclusive<u32>; 5] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    0x2ff..=0x2ff,
];

/// For each leaf and subleaf of CPUID, the registers whose bits are features, from EAX as bit 0.
const FEATURE_LEAVES: [(u32, u32, u8); 7] = [
    (1, 0, 0b1100),
    (7, 0, 0b1110),
    (7, 1, 0b1001),
    (0xd, 0, 0b1001),
    (0xd, 1, 0b1101),
    (0x4000_0001, 0, 0b0001),
    (0x8000_0001, 0, 0b1100),
];
/// Intel's and AMD's descriptions of the PMU.
const PMU_LEAVES: [u32; 2] = [0xa, 0x8000_0022];
/// Family and model, without the stepping.
const MODEL: u32 = 0x0fff_0ff0;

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
}

#[derive(Debug, Deserialize, Serialize)]
pub struct VcpuState {
    activity: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended: Box<kvm_xsave>,
    extended_control: kvm_xcrs,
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
}

impl Processor {
    pub fn describe(kvm: &Kvm, cpuid: &CpuId, vcpus: &[VcpuFd]) -> Result<Self> {
        let listed = kvm.get_msr_index_list().context("ask KVM for its MSRs")?;
        let all = (listed.as_slice().iter().copied()).chain(MTRRS.into_iter().flatten());
        let mut msrs = Vec::from_iter(all.filter(|&index| !Plan::saves_msr(index)));
        // It is taken against the TSC, so that must be set first.
        msrs.sort_by_key(|&index| index == MSR_TSC_DEADLINE);
        Ok(Self {
            cpuid: cpuid.as_slice().into(),
            msrs,
            tsc_khz: vcpus.first().and_then(|vcpu| vcpu.get_tsc_khz().ok()),
        })
    }

    pub fn cpuid(&self) -> Result<CpuId> {
        (CpuId::from_entries(&self.cpuid).map_err(io::Error::other)).context("build a vCPU's CPUID")
    }

    /// Says what a guest that has seen this processor would miss on one with the `offered` CPUID.
    pub fn check(&self, offered: &CpuId) -> Result<(), String> {
        let both = |function, index| {
            [&self.cpuid, offered.as_slice()].map(|entries| {
                let entry =
                    (entries.iter()).find(|it| (it.function, it.index) == (function, index));
                entry.map_or([0; 4], |it| [it.eax, it.ebx, it.ecx, it.edx])
            })
        };
        let ([had, has], [vendor, vendor_here]) = (both(1, 0).map(|leaf| leaf[0]), both(0, 0));
        if had & MODEL != has & MODEL || vendor[1..] != vendor_here[1..] {
            return Err(format!(
                "it was taken on another model of processor, with another PMU (signature {had:#x}, \
                 and here {has:#x})"
            ));
        }
        if let Some(leaf) = PMU_LEAVES
            .into_iter()
            .find(|&leaf| both(leaf, 0)[0] != both(leaf, 0)[1])
        {
            let [had, has] = both(leaf, 0);
            return Err(format!(
                "this host would give it another PMU (CPUID leaf {leaf:#x} was {had:x?}, and here \
                 is {has:x?})"
            ));
        }
        for (function, index, registers) in FEATURE_LEAVES {
            let [had, has] = both(function, index);
            for (place, name) in ["EAX", "EBX", "ECX", "EDX"].into_iter().enumerate() {
                if let (1, missing @ 1..) = (registers >> place & 1, had[place] & !has[place]) {
                    return Err(format!(
                        "this host lacks features that its guest had (bits {missing:#x} of {name} \
                         in CPUID leaf {function:#x}.{index})"
                    ));
                }
            }
        }
        Ok(())
    }

    pub fn restore_tsc_rate(&self, vcpu: &VcpuFd) -> Result<(), String> {
        let (Some(had), Ok(has)) = (self.tsc_khz, vcpu.get_tsc_khz()) else {
            return Ok(());
        };
        if had.abs_diff(has) <= has / (1_000_000 / TSC_TOLERANCE_PPM) {
            return Ok(());
        }
        (vcpu.set_tsc_khz(had)).map_err(|_| {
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
        Ok(Self {
            activity,
            general: vcpu.get_regs().context(SAVE)?,
            special: vcpu.get_sregs().context(SAVE)?,
            extended: Box::new(vcpu.get_xsave().context(SAVE)?),
            extended_control: vcpu.get_xcrs().context(SAVE)?,
            debug: vcpu.get_debug_regs().context(SAVE)?,
            // A timer that expires between these two then fires twice, which is better than never.
            msrs: Registers::read(vcpu, &processor.msrs)?,
            apic: vcpu.get_lapic().context(SAVE)?,
            pmu: plan.save(vcpu)?,
            events: vcpu.get_vcpu_events().context(SAVE)?,
        })
    }

    /// All but the PMU. Each step needs those before it, or would be undone by them.
    pub fn restore(&self, vcpu: &VcpuFd) -> Result<()> {
        const RESTORE: &str = "set a vCPU's state";
        vcpu.set_mp_state(self.activity).context(RESTORE)?;
        vcpu.set_regs(&self.general).context(RESTORE)?;
        vcpu.set_sregs(&self.special).context(RESTORE)?;
        // This fails if the process has asked for AMX, whose state is larger than the structure.
        vcpu.get_xsave().context(RESTORE)?;
        // SAFETY: KVM reads no more than the structure, as it has just written no more.
        unsafe { vcpu.set_xsave(&self.extended) }.context(RESTORE)?;
        vcpu.set_xcrs(&self.extended_control).context(RESTORE)?;
        vcpu.set_debug_regs(&self.debug).context(RESTORE)?;
        vcpu.set_lapic(&self.apic).context(RESTORE)?;
        self.msrs.write(vcpu)?;
        // Tells the guest's watchdogs that it was held up. Without kvmclock it has no effect.
        _ = vcpu.kvmclock_ctrl();
        vcpu.set_vcpu_events(&self.events).context(RESTORE)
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
        (chips.iter_mut().try_for_each(|chip| vm.get_irqchip(chip)))
            .context("read the interrupt controllers")?;
        let clock = vm.get_clock().context("read the guest's clock")?;
        Ok(Self { chips, clock })
    }

    /// KVM notes the time of day only on a host whose own clock is the TSC.
    pub fn knows_time_of_day(&self) -> bool {
        self.clock.flags & KVM_CLOCK_REALTIME != 0
    }

    /// The vCPUs must be restored already.
    pub fn restore(&self, vm: &VmFd, advances_clock: bool) -> Result<()> {
        (self.chips.iter().try_for_each(|chip| vm.set_irqchip(chip)))
            .context("set the interrupt controllers")?;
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
