//! What a host says about itself.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use super::Cpus;
use crate::cpuid;

/// All that a [`Verdict`](super::Verdict) rests on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Facts {
    /// The processor is Intel's.
    pub is_intel: bool,
    /// The host runs under a hypervisor, so its VMX is nested.
    pub is_guest: bool,
    /// The kernel has events delivered by FRED rather than through the IDT.
    pub uses_fred: bool,
    /// The NMI watchdog is on.
    pub has_watchdog: bool,
    /// The CPUs that are online.
    pub online_cpus: Cpus,
    /// `KVM_CAP_PMU_PASSTHROUGH` has `KVM_PMU_PASSTHROUGH_NMI`.
    pub kvm_offers_it: bool,
    /// What a kernel with the patches shows in sysfs.
    pub parameters: Option<Parameters>,
}

/// The `kvm` module's parameters for NMI passthrough.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameters {
    /// The administrator has consented.
    pub is_allowed: bool,
    /// The CPUs that can arm: on which KVM may run a guest with NMI exiting off.
    pub cpus: Cpus,
    /// The name of an NMI handler whose NMIs the kernel cannot track.
    pub veto: Option<String>,
}

impl Facts {
    /// Reads CPUID, `/proc` and `/sys`. The caller, who has `/dev/kvm` open, supplies the rest.
    pub fn gather(kvm_offers_it: bool) -> Self {
        // Unlike CPUID, these flags tell what the kernel uses.
        let flags = cpu_flags().unwrap_or_default();
        let has_flag = |name| flags.split(' ').any(|flag| flag == name);
        let online = read("/sys/devices/system/cpu/online");
        Self {
            is_intel: cpuid::is_intel(),
            is_guest: has_flag("hypervisor"),
            uses_fred: has_flag("fred"),
            has_watchdog: watchdog_is_on(),
            online_cpus: online
                .and_then(|list| Cpus::parse(&list))
                .unwrap_or_default(),
            kvm_offers_it,
            parameters: parameters(),
        }
    }
}

/// Whether the host's NMI watchdog is on now.
pub fn watchdog_is_on() -> bool {
    read("/proc/sys/kernel/nmi_watchdog").is_some_and(|value| value == "1")
}

fn parameters() -> Option<Parameters> {
    let parameter = |name| read(&format!("/sys/module/kvm/parameters/{name}"));
    Some(Parameters {
        is_allowed: parameter("allow_nmi_passthrough")? == "Y",
        cpus: Cpus::parse(&parameter("nmi_passthrough_cpus")?)?,
        veto: Some(parameter("nmi_passthrough_veto")?).filter(|name| !name.is_empty()),
    })
}

/// Stops at the first CPU, for the whole file is slow to make on a large host.
fn cpu_flags() -> Option<String> {
    let lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines();
    (lines.map_while(Result::ok)).find(|line| line.starts_with("flags"))
}

fn read(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}
