//! The flags of `tallyvm run`, which `stat` and `record` take too.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};
use tallyvm::image::Image;
use tallyvm::pmu::{Event, Filter, Mode, MsrGroups, ParseError, Policy, Request, Subset};
use tallyvm::{EmulatorFilter, SpinBoost};

use crate::devices::Devices;
use crate::environment::Environment;

#[derive(Args)]
#[command(group(ArgGroup::new("workload").args(["program", "image_reference"]).multiple(true)))]
pub struct Run {
    /// The guest's kernel, as an ELF file (vmlinux) or a bzImage [default: tallyvm's small kernel
    /// if it is installed, or else the distribution's]
    #[arg(long, value_name = "PATH", env = "TALLYVM_KERNEL")]
    pub kernel: Option<PathBuf>,
    /// An initial RAM disk
    #[arg(long, value_name = "PATH")]
    pub initrd: Option<PathBuf>,
    /// Kernel arguments, added after the built-in ones
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Option<String>,
    /// The number of vCPUs, from 1 to 32
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: u32,
    /// The size of the guest's memory, such as 512M or 2G
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = mebibytes)]
    pub memory: u64,
    #[command(flatten)]
    pub devices: Devices,
    /// Give the guest performance counters through KVM's standard virtual PMU, which needs no
    /// kernel patches
    #[arg(long, conflicts_with_all = ["pmu_passthrough", "nmi_passthrough"])]
    pmu: bool,
    /// Let the guest access the hardware's performance counters directly, without VM exits
    #[arg(long)]
    pmu_passthrough: bool,
    /// Like --pmu-passthrough, and also deliver the counters' interrupts without VM exits. Use it
    /// only for trusted guests
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "always")]
    nmi_passthrough: Option<When>,
    /// Limit the guest to N general-purpose and M fixed counters
    #[arg(long, value_name = "gp=N,fixed=M")]
    pmu_counters: Option<Subset>,
    /// With passthrough, the PMU registers that the guest accesses without VM exits: a list of
    /// counters, globals, selectors and lvtpc, or none. lvtpc needs --nmi-passthrough, and lets the
    /// guest stall the host [default: counters,globals]
    #[arg(long, value_name = "GROUPS")]
    pmu_msrs: Option<MsrGroups>,
    /// Let the guest count only these events. Name them as for perf, such as
    /// cycles,L1-dcache-loads,r20c4; `tallyvm list` shows the names
    #[arg(long, value_name = "EVENTS", value_parser = event_list)]
    pmu_allow: Vec<EventList>,
    /// Stop the guest from counting these events; their counters stay at zero
    #[arg(long, value_name = "EVENTS", value_parser = event_list)]
    #[arg(conflicts_with = "pmu_allow")]
    pmu_deny: Vec<EventList>,
    /// Give the guest last branch records, for perf record -b or -j
    #[arg(long)]
    pmu_lbr: bool,
    /// Count the guest's instructions and cycles where it cannot forge them, and print them when
    /// the VM ends. A guest with a PMU gets two general counters fewer
    #[arg(long)]
    meter: bool,
    /// Make vCPUs that share host CPUs spin less, by a list of ipi, relaxed and deboost
    #[arg(long, value_name = "LIST")]
    pub spin_boost: Option<SpinBoost>,
    /// Limit KVM's instruction emulator to what belongs in each context: count reports anything
    /// else, and enforce refuses it
    #[arg(long, value_name = "MODE")]
    pub emulator_filter: Option<EmulatorFilter>,
    /// Pin the vCPUs to these host CPUs in order, such as 2,4-6
    #[arg(long, value_name = "CPULIST", value_delimiter = ',', value_parser = cpu_range)]
    pub pin: Vec<RangeInclusive<u16>>,
    /// Use this container image as the root: an OCI layout, an OCI or docker save archive, or a
    /// name in a registry. Without PROGRAM, the image's own command runs
    #[arg(long = "image", value_name = "REF", conflicts_with_all = ["rootfs", "host_fs"])]
    pub image_reference: Option<OsString>,
    /// That image, once it is in the cache.
    #[arg(skip)]
    pub image: Option<Image>,
    /// Run this in place of the image's entrypoint. Give '' to run PROGRAM by itself
    #[arg(long, value_name = "PROGRAM", requires = "image_reference")]
    pub entrypoint: Option<OsString>,
    #[command(flatten)]
    pub environment: Environment,
    /// Copy a host file or directory into the program's working directory in the guest
    #[arg(long, value_name = "PATH", requires = "workload")]
    pub file: Vec<PathBuf>,
    /// When the program ends, copy this file or directory from its working directory back to the
    /// host
    #[arg(long, value_name = "PATH", requires = "workload")]
    pub out: Vec<PathBuf>,
    /// Stop the guest after this long, such as 30s or 5m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Print each vCPU's VM exit count and PMU statistics when the VM ends
    #[arg(long)]
    pub stats: bool,
    /// Watch the guest from outside, and write its processes, threads and system calls to this file
    /// as JSON when the VM ends. Each system call then costs a VM exit
    #[arg(long, value_name = "PATH")]
    pub observe: Option<PathBuf>,
    /// Sample the guest from outside, and write a flame graph of its processes and its kernel to
    /// this SVG file when the VM ends
    #[arg(long, value_name = "PATH")]
    pub observe_flamegraph: Option<PathBuf>,
    /// Run without the sandbox's seccomp filters
    #[arg(long)]
    pub no_seccomp: bool,
    /// The program to run in the guest, and its arguments
    #[arg(last = true, value_name = "PROGRAM")]
    pub program: Vec<OsString>,
}

/// One flag's value. clap would split it at the commas in braces and slashes too.
type EventList = Vec<Event>;

#[derive(Clone, Copy, ValueEnum)]
enum When {
    /// All the time, so the guest needs no changes. This is the default
    Always,
    /// Only while the guest asks for it, with hypercall 13 to start and 14 to stop
    OnDemand,
}

impl Run {
    pub fn pmu_request(&self) -> Request {
        let mut request = Request::new(self.pmu_mode());
        request.counters = self.pmu_counters.unwrap_or_default();
        request.msrs = self.pmu_msrs;
        request.filter = match (&self.pmu_allow[..], &self.pmu_deny[..]) {
            ([], []) => None,
            ([], denied) => Some(Filter::Deny(denied.concat())),
            (allowed, _) => Some(Filter::Allow(allowed.concat())),
        };
        request.lbr = self.pmu_lbr;
        request.meter = self.meter;
        request
    }

    fn pmu_mode(&self) -> Mode {
        match self.nmi_passthrough {
            Some(When::Always) => Mode::NmiPassthrough(Policy::Always),
            Some(When::OnDemand) => Mode::NmiPassthrough(Policy::OnDemand),
            None if self.pmu_passthrough => Mode::Passthrough,
            None if self.pmu => Mode::Kvm,
            None => Mode::Off,
        }
    }
}

fn event_list(text: &str) -> Result<EventList, ParseError> {
    let events = tallyvm::events::split(text);
    events.into_iter().map(str::parse).collect()
}

/// Units are binary, and a bare number is in MiB, as for Firecracker and QEMU.
fn mebibytes(text: &str) -> Result<u64, &'static str> {
    let size = || {
        parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .ok()
    };
    let whole = || size().filter(|bytes| bytes % (1 << 20) == 0);
    text.parse()
        .ok()
        .or_else(|| whole().map(|bytes| bytes >> 20))
        .ok_or("expected a whole number of MiB, such as 512M or 2G")
}

fn cpu_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected CPU numbers and ranges, such as 2,4-6"),
    }
}

/// A bare number is in seconds, as for `timeout`.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    seconds()
        .or_else(|| humantime::parse_duration(text).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a time above zero, such as 30s or 5m")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        run: Run,
    }

    fn parse(flags: &str) -> Run {
        Flags::parse_from(format!("run {flags}").split(' ')).run
    }

    #[test]
    fn nmi_passthrough_takes_its_value_only_after_an_equals_sign() {
        for (flags, policy) in [
            ("--nmi-passthrough", Policy::Always),
            ("--nmi-passthrough=always", Policy::Always),
            ("--nmi-passthrough=on-demand", Policy::OnDemand),
            ("--nmi-passthrough --pmu-passthrough", Policy::Always),
            (
                "--pmu-passthrough --nmi-passthrough=on-demand",
                Policy::OnDemand,
            ),
        ] {
            let run = parse(&format!("{flags} -- on-demand"));
            assert_eq!(run.pmu_mode(), Mode::NmiPassthrough(policy), "{flags}");
            assert_eq!(run.program, ["on-demand"]);
        }
    }

    #[test]
    fn a_list_of_events_is_split_outside_braces_and_slashes() {
        let run = parse("--pmu-deny cpu/event=0xc4,umask=1/,{cycles,rc0} --pmu-deny rc5");
        let events = ["cpu/event=0xc4,umask=1/", "{cycles,rc0}", "rc5"];
        let events = events.map(|event| event.parse().unwrap());
        assert_eq!(run.pmu_request().filter, Some(Filter::Deny(events.into())));
    }

    #[test]
    fn sizes_are_binary_and_default_to_mebibytes() {
        for text in ["1536", "1536M", "1536m", "1536MiB", "1536 MB", "1.5G"] {
            assert_eq!(mebibytes(text), Ok(1536), "{text}");
        }
        for text in ["", "lots", "-1M", "100K", "1e30G"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_default_to_seconds() {
        for text in ["90", "90.0", "90s", "1.5m", "1m 30s", "90000ms"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "0s", "-1", "inf", "NaN", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn cpu_lists_read_as_the_kernel_writes_them() {
        assert_eq!(parse("--pin 2,4-6").pin, [2..=2, 4..=6]);
        for text in ["", "3-1", "1-", "a", "0-99999999999"] {
            assert!(cpu_range(text).is_err(), "{text}");
        }
    }
}
