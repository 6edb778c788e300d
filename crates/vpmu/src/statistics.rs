//! A vCPU's PMU statistics, from KVM's binary statistics file.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use kvm_bindings::{KVMIO, kvm_stats_desc, kvm_stats_header};
use kvm_ioctls::{Kvm, VcpuFd};
use vmm_sys_util::ioctl::{_IOC_NONE, ioctl, ioctl_expr};

use crate::{Error, nmi, uapi};

const KVM_GET_STATS_FD: u64 = ioctl_expr(_IOC_NONE, KVMIO, 0xce, 0);
/// KVM describes its statistics in a few KiB.
const MAX_DESCRIPTORS_SIZE: usize = 1 << 20;

/// Those of the series `spin-boost` and `emulator-filter`. A kernel without them cannot tell.
const OPTIONAL: [&str; 8] = [
    "ple_exits",
    "ple_longest_run",
    "spin_yield_attempts",
    "spin_yields",
    "spin_ipi_boosts",
    "spin_relaxed_boosts",
    "spin_deboosts",
    "emulator_refusals",
];

/// One vCPU's statistics since it was created. All but `exits` and `nmi_injections` stay 0 unless the
/// backend is [`Passthrough`](crate::Backend::Passthrough).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The number of VM exits, for any reason.
    pub exits: u64,
    /// The number of NMIs that KVM injected, which include the PMIs that caused a VM exit.
    pub nmi_injections: u64,
    /// How often KVM loaded the guest's PMU state into the hardware, to stay there across VM exits.
    pub pmu_loads: u64,
    /// How often the host's perf took the PMU back while the vCPU was still on its host CPU.
    pub pmu_reclaims: u64,
    /// The number of VM entries for which KVM had to load and save the PMU state separately,
    /// because the host had perf events on that CPU.
    pub pmu_fallbacks: u64,
    /// How often the guest started to use its PMU, so that KVM started to pass it through.
    pub pmu_arms: u64,
    /// How often KVM found the guest's PMU idle, and stopped passing it through.
    pub pmu_disarms: u64,
    /// How often KVM loaded the guest's last branch records into the hardware.
    pub lbr_loads: u64,
    /// The number of PMIs after which the guest did not have to unmask its LVTPC.
    pub pmu_auto_unmasks: u64,
    /// The number of writes to event selectors that KVM handled in its fast path.
    pub pmu_fast_selectors: u64,
    /// The statistics of NMI passthrough.
    pub nmi: nmi::Counts,
}

impl Counts {
    /// Returns each count with KVM's name for it.
    pub fn named(mut self) -> impl Iterator<Item = (&'static str, u64)> {
        Vec::from_iter(self.named_mut().map(|(name, total)| (name, *total))).into_iter()
    }

    fn named_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut u64)> {
        let own = [
            ("exits", &mut self.exits),
            ("nmi_injections", &mut self.nmi_injections),
            ("pmu_loads", &mut self.pmu_loads),
            ("pmu_reclaims", &mut self.pmu_reclaims),
            ("pmu_fallbacks", &mut self.pmu_fallbacks),
            ("pmu_arms", &mut self.pmu_arms),
            ("pmu_disarms", &mut self.pmu_disarms),
            ("lbr_loads", &mut self.lbr_loads),
            ("pmu_auto_unmasks", &mut self.pmu_auto_unmasks),
            ("pmu_fast_selectors", &mut self.pmu_fast_selectors),
        ];
        own.into_iter().chain(self.nmi.named_mut())
    }
}

/// A handle on one vCPU's statistics. Any thread can read it while the vCPU runs.
#[derive(Debug)]
pub struct Statistics {
    file: File,
    offsets: HashMap<String, u64>,
}

impl Statistics {
    /// Opens the statistics of `vcpu`, which must not be running. Until the handle is dropped, the
    /// kernel keeps the VM alive, and the VM keeps the host's PMU reserved.
    pub fn open(vcpu: &VcpuFd) -> Result<Self, Error> {
        let open = || {
            // SAFETY: this request takes no argument and touches no memory of ours.
            let descriptor = uapi::checked(unsafe { ioctl(vcpu, KVM_GET_STATS_FD) })?;
            // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
            let file = unsafe { File::from_raw_fd(descriptor) };
            let offsets = value_offsets(&file)?;
            io::Result::Ok(Self { file, offsets })
        };
        open().map_err(Error::kvm("open a vCPU's statistics"))
    }

    /// Reads the current totals.
    pub fn read(&self) -> Result<Counts, Error> {
        let mut counts = Counts::default();
        for (name, total) in counts.named_mut() {
            *total = self.value(name)?;
        }
        Ok(counts)
    }

    /// Reads the statistics of the series `spin-boost` and `emulator-filter`, with KVM's name for each.
    /// Those of a series that the kernel lacks are left out.
    pub fn read_optional(&self) -> Result<Vec<(&'static str, u64)>, Error> {
        let names = OPTIONAL
            .into_iter()
            .filter(|&name| self.offsets.contains_key(name));
        names.map(|name| Ok((name, self.value(name)?))).collect()
    }

    pub(crate) fn value(&self, name: &str) -> Result<u64, Error> {
        // A kernel without the series has no PMU statistics.
        let Some(&offset) = self.offsets.get(name) else {
            return Ok(0);
        };
        let mut bytes = [0; 8];
        self.file
            .read_exact_at(&mut bytes, offset)
            .map_err(Error::kvm("read a vCPU's statistics"))?;
        Ok(u64::from_ne_bytes(bytes))
    }
}

/// The names of all the statistics that this kernel keeps for a vCPU.
pub(crate) fn names(kvm: &Kvm) -> Option<Vec<String>> {
    let vm = kvm.create_vm().ok()?;
    // Or the host's perf events could keep the vCPU from being made.
    uapi::disable_pmu(&vm).ok()?;
    let statistics = Statistics::open(&vm.create_vcpu(0).ok()?).ok()?;
    Some(statistics.offsets.into_keys().collect())
}

/// Where in the file each statistic's value is, by name.
pub fn value_offsets(file: &File) -> io::Result<HashMap<String, u64>> {
    let mut header = [0; size_of::<kvm_stats_header>()];
    file.read_exact_at(&mut header, 0)?;
    let name_size = field(&header, offset_of!(kvm_stats_header, name_size));
    let count = field(&header, offset_of!(kvm_stats_header, num_desc));
    let descriptors_at = field(&header, offset_of!(kvm_stats_header, desc_offset));
    let values_at = field(&header, offset_of!(kvm_stats_header, data_offset));

    let descriptor_size = size_of::<kvm_stats_desc>() + name_size as usize;
    let size = descriptor_size.saturating_mul(count as usize);
    if size > MAX_DESCRIPTORS_SIZE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut descriptors = vec![0; size];
    file.read_exact_at(&mut descriptors, descriptors_at.into())?;

    let locate = |descriptor: &[u8]| {
        let name = CStr::from_bytes_until_nul(&descriptor[size_of::<kvm_stats_desc>()..])
            .map_err(io::Error::other)?;
        let offset = field(descriptor, offset_of!(kvm_stats_desc, offset));
        let name = name.to_string_lossy().into_owned();
        Ok((name, u64::from(values_at) + u64::from(offset)))
    };
    descriptors.chunks(descriptor_size).map(locate).collect()
}

fn field(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(std::array::from_fn(|index| bytes[offset + index]))
}
