//! From Firecracker's settings to the library's, which has the rules for their values.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use tallyvm::pmu::{self, Event, Filter, Mode, MsrGroups, Policy, Request};
use tallyvm::{Cache, Config, ConfigBuilder, DEFAULT_BOOT_ARGS, Error, RateLimit, TokenBucket};
use tallyvm::{EmulatorFilter, SpinBoost};
use tallyvm_api::model::{self, CacheType, HugePages, MsrGroup, NmiPolicy, PmuMode};
use tallyvm_api::{At, Fault, FilterMode, OwnSettings, Setting, Settings, Unsupported};

use crate::remedy;

/// Refuses what is wrong with `setting` itself, on this host and `machine`, and names its key.
pub fn check(setting: &Setting, machine: &model::Machine) -> Result<(), Fault> {
    match setting {
        Setting::Balloon(settings) => balloon(settings)?
            .check(machine.mem_size_mib)
            .at("amount_mib"),
        Setting::BootSource(source) => {
            check_readable(&source.kernel_image_path).at("kernel_image_path")?;
            source
                .initrd_path
                .as_deref()
                .map_or(Ok(()), check_readable)
                .at("initrd_path")
        }
        Setting::Drive(settings) => {
            let drive = drive(settings)?;
            drive.check().map_err(|error| match error {
                Error::File { .. } => Fault::from(error).at("path_on_host"),
                _ => Fault::from(error).at("partuuid"),
            })
        }
        Setting::Interface(settings) => {
            let interface = interface(settings)?;
            let plain = tallyvm::Interface::new(&interface.id, &interface.tap);
            plain.check().at("host_dev_name")?;
            interface.check().at("mtu")?;
            interface.probe().at("host_dev_name")
        }
        Setting::Vsock(settings) => {
            tallyvm::Vsock::new(&settings.uds_path)
                .check()
                .at("uds_path")?;
            let vsock = vsock(settings);
            vsock.check().at("guest_cid")?;
            vsock.probe().at("uds_path")
        }
        _ => Ok(()),
    }
}

/// Refuses settings that do not fit together. No file is opened.
pub fn builder(settings: &Settings) -> Result<ConfigBuilder, Fault> {
    let source = &settings.boot_source;
    let mut builder = Config::builder(&source.kernel_image_path)
        .boot_args(source.boot_args.as_deref().unwrap_or(DEFAULT_BOOT_ARGS))
        .keyboard(true);
    if let Some(initrd) = &source.initrd_path {
        builder = builder.initrd(initrd);
    }
    let mut pmu = pmu(&settings.pmu)?;
    pmu.meter = settings.own.meter.enabled;
    builder = machine(builder, &settings.machine_config)?.pmu(pmu);
    builder = add_own(builder, settings.own);
    for settings in &settings.drives {
        builder = builder.drive(drive(settings)?);
    }
    for settings in &settings.network_interfaces {
        builder = builder.interface(interface(settings)?);
    }
    if let Some(settings) = &settings.vsock {
        builder = builder.vsock(vsock(settings));
    }
    if let Some(settings) = &settings.entropy {
        let mut entropy = tallyvm::Entropy::default();
        entropy.limit = rate_limit(settings.rate_limiter);
        builder = builder.entropy(entropy);
    }
    if let Some(settings) = &settings.balloon {
        builder = builder.balloon(balloon(settings)?);
    }
    builder.check().map_err(refusal)?;
    Ok(builder)
}

/// The whole configuration, with its files checked.
pub fn config(settings: &Settings) -> Result<Config, Fault> {
    builder(settings)?.build().map_err(|error| match error {
        // The other values have passed already. The arguments or the initrd are too long.
        Error::Config(_) => Fault::from(error).at("boot-source"),
        _ => blame(error),
    })
}

/// Finds the key of a failure to build or start the machine.
pub fn blame(error: Error) -> Fault {
    let key = match error {
        Error::Kernel { .. } => "boot-source.kernel_image_path",
        Error::TooLittleMemory { .. } => "machine-config.mem_size_mib",
        Error::Pmu(pmu::Error::Refused(pmu::Refusal::NoMeter(_))) => "meter",
        Error::Pmu(pmu::Error::Refused(pmu::Refusal::MissingSeries(
            series @ (pmu::Series::SpinBoost | pmu::Series::EmulatorFilter),
        ))) => series.name(),
        Error::Pmu(_) => "pmu",
        _ => "",
    };
    refusal(error).at(key)
}

fn refusal(error: Error) -> Fault {
    Fault::new(remedy::with_keys(&error))
}

/// What is in the file is judged at boot, as by Firecracker.
fn check_readable(path: &Path) -> Result<(), Fault> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Fault::new(format_args!("cannot read {}: {cause}", path.display()))
    };
    // Opening a FIFO would block.
    match fs::metadata(path) {
        Ok(metadata) if !metadata.is_file() => Err(refuse(&"not a regular file")),
        _ => File::open(path).map(drop).map_err(|cause| refuse(&cause)),
    }
}

fn machine(builder: ConfigBuilder, machine: &model::Machine) -> Result<ConfigBuilder, Fault> {
    if machine.cpu_template.is_some() {
        return Err(Unsupported::CpuTemplates).at("cpu_template");
    }
    if machine.huge_pages == HugePages::Hugetlbfs {
        return Err(Unsupported::Hugetlbfs).at("huge_pages");
    }
    if machine.mem_size_mib == 0 {
        return Err(Fault::new("a guest needs memory; give 128, say").at("mem_size_mib"));
    }
    let builder = builder.cpus(machine.vcpu_count).smt(machine.smt);
    builder.check().at("vcpu_count")?;
    let builder = builder
        .memory_mib(machine.mem_size_mib)
        .track_dirty_pages(machine.track_dirty_pages);
    builder.check().at("mem_size_mib")?;
    Ok(builder)
}

fn drive(settings: &model::Drive) -> Result<tallyvm::Drive, Fault> {
    if settings.socket.is_some() {
        return Err(Unsupported::VhostUser).at("socket");
    }
    let path = settings
        .path_on_host
        .as_ref()
        .ok_or_else(|| Fault::new("missing field `path_on_host`"))?;
    let mut drive = tallyvm::Drive::new(&settings.drive_id, path);
    drive.read_only = settings.is_read_only.unwrap_or(false);
    drive.root = settings.is_root_device;
    drive.partuuid = settings.partuuid.clone();
    drive.cache = match settings.cache_type {
        CacheType::Unsafe => Cache::Unsafe,
        CacheType::Writeback => Cache::Writeback,
    };
    drive.limit = rate_limit(settings.rate_limiter);
    Ok(drive)
}

fn interface(settings: &model::Interface) -> Result<tallyvm::Interface, Fault> {
    let mut interface = tallyvm::Interface::new(&settings.iface_id, &settings.host_dev_name);
    interface.mac = settings
        .guest_mac
        .as_deref()
        .map(str::parse)
        .transpose()
        .at("guest_mac")?;
    interface.mtu = settings.mtu;
    interface.receive_limit = rate_limit(settings.rx_rate_limiter);
    interface.transmit_limit = rate_limit(settings.tx_rate_limiter);
    Ok(interface)
}

fn vsock(settings: &model::Vsock) -> tallyvm::Vsock {
    let mut vsock = tallyvm::Vsock::new(&settings.uds_path);
    vsock.guest_cid = settings.guest_cid;
    vsock
}

fn balloon(settings: &model::Balloon) -> Result<tallyvm::Balloon, Fault> {
    if settings.free_page_hinting {
        return Err(Unsupported::FreePageHinting).at("free_page_hinting");
    }
    let seconds = settings.stats_polling_interval_s;
    let mut balloon = tallyvm::Balloon::default();
    balloon.target_mib = settings.amount_mib;
    balloon.deflate_on_oom = settings.deflate_on_oom;
    balloon.statistics_interval = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
    balloon.free_page_reporting = settings.free_page_reporting;
    Ok(balloon)
}

pub fn rate_limit(limiter: Option<model::RateLimiter>) -> RateLimit {
    let bucket = |settings: model::TokenBucket| {
        let mut bucket =
            TokenBucket::new(settings.size, Duration::from_millis(settings.refill_time));
        bucket.one_time_burst = settings.one_time_burst.unwrap_or(0);
        bucket
    };
    let limiter = limiter.unwrap_or_default();
    let mut limit = RateLimit::default();
    limit.bytes = limiter.bandwidth.map(bucket);
    limit.operations = limiter.ops.map(bucket);
    limit
}

/// The meter goes with the PMU's request instead.
fn add_own(builder: ConfigBuilder, own: OwnSettings) -> ConfigBuilder {
    let mut boost = SpinBoost::default();
    boost.ipi = own.spin_boost.ipi;
    boost.relaxed = own.spin_boost.relaxed;
    boost.deboost = own.spin_boost.deboost;
    let filter = match own.emulator_filter.mode {
        FilterMode::Off => EmulatorFilter::Off,
        FilterMode::Count => EmulatorFilter::Count,
        FilterMode::Enforce => EmulatorFilter::Enforce,
    };
    builder.spin_boost(boost).emulator_filter(filter)
}

fn pmu(settings: &model::Pmu) -> Result<Request, Fault> {
    let mut request = Request::new(match (settings.mode, settings.nmi_policy) {
        (PmuMode::NmiPassthrough, Some(NmiPolicy::OnDemand)) => {
            Mode::NmiPassthrough(Policy::OnDemand)
        }
        (PmuMode::NmiPassthrough, _) => Mode::NmiPassthrough(Policy::Always),
        (_, Some(_)) => {
            return Err(Fault::new("it needs the mode \"nmi-passthrough\"").at("nmi_policy"));
        }
        (PmuMode::PmuPassthrough, None) => Mode::Passthrough,
        (PmuMode::Pmu, None) => Mode::Kvm,
        (PmuMode::None, None) => Mode::Off,
    });
    request.counters.general = settings.counters.and_then(|counters| counters.gp);
    request.counters.fixed = settings.counters.and_then(|counters| counters.fixed);
    request.msrs = settings.msrs.as_ref().map(|names| {
        let mut groups = MsrGroups::NONE;
        groups.counters = names.contains(&MsrGroup::Counters);
        groups.globals = names.contains(&MsrGroup::Globals);
        groups.selectors = names.contains(&MsrGroup::Selectors);
        groups
    });
    request.filter = match (&settings.allow, &settings.deny) {
        (None, None) => None,
        (Some(allowed), None) => Some(Filter::Allow(events("allow", allowed)?)),
        (None, Some(denied)) => Some(Filter::Deny(events("deny", denied)?)),
        _ => return Err(Fault::new("give allow or deny, not both").at("deny")),
    };
    request.lbr = settings.lbr;
    Ok(request)
}

fn events(key: &str, names: &[String]) -> Result<Vec<Event>, Fault> {
    let parse = |(index, name): (_, &String)| name.parse().at(&format!("{key}[{index}]"));
    names.iter().enumerate().map(parse).collect()
}
