//! Firecracker's routes for snapshots.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tallyvm::pmu::{Filter, Mode, Policy, Request};
use tallyvm::{Cache, Machine, RateLimit, Snapshot, Vm};
use tallyvm_api::model::{
    self, BackendType, CacheType, CreateSnapshot, LoadSnapshot, MsrGroup, NmiPolicy, PmuMode,
    SnapshotPages, SnapshotType,
};
use tallyvm_api::{At, Fault, Setting, Settings, Unsupported};

use super::own;

pub fn create(vm: &Vm, request: &CreateSnapshot, own_files: &[PathBuf]) -> Result<(), Fault> {
    if !vm.is_paused() {
        return Err(Fault::new(
            "the microVM is running; pause it with PATCH /vm first",
        ));
    }
    let state = &request.snapshot_path;
    let memory = &request.mem_file_path;
    check_not_among(state, own_files).at("snapshot_path")?;
    check_not_among(memory, own_files).at("mem_file_path")?;
    match request.snapshot_type {
        SnapshotType::Full => vm.snapshot(state, memory)?,
        SnapshotType::Diff => vm.snapshot_diff(state, memory)?,
    }
    Ok(())
}

/// The library knows only of the machine's own files.
fn check_not_among(target: &Path, own_files: &[PathBuf]) -> Result<(), Fault> {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let Some(target) = identity(target) else {
        return Ok(());
    };
    match own_files.iter().find(|path| identity(path) == Some(target)) {
        Some(path) => Err(Fault::new(format_args!(
            "it would overwrite {}, which this process uses; choose another path",
            path.display()
        ))),
        None => Ok(()),
    }
}

/// The names of its duration in the metrics.
pub fn latency_names(request: &CreateSnapshot) -> [&'static str; 2] {
    match request.snapshot_type {
        SnapshotType::Full => ["full_create_snapshot", "vmm_full_create_snapshot"],
        SnapshotType::Diff => ["diff_create_snapshot", "vmm_diff_create_snapshot"],
    }
}

pub fn open(request: &LoadSnapshot) -> Result<Snapshot, Fault> {
    let memory = match (&request.mem_backend, &request.mem_file_path) {
        (Some(backend), None) if backend.backend_type == BackendType::Uffd => {
            return Err(Unsupported::Uffd).at("mem_backend.backend_type");
        }
        (Some(backend), None) => &backend.backend_path,
        (None, Some(path)) => path,
        _ => return Err(Fault::new("give either mem_backend or mem_file_path")),
    };
    if request.huge_pages == SnapshotPages::Hugetlbfs {
        return Err(Unsupported::Hugetlbfs).at("huge_pages");
    }
    let mut snapshot = Snapshot::open(&request.snapshot_path, memory)?
        .track_dirty_pages(request.track_dirty_pages || request.enable_diff_snapshots);
    for change in &request.network_overrides {
        snapshot = snapshot
            .tap(&change.iface_id, &change.host_dev_name)
            .at("network_overrides")?;
    }
    if let Some(change) = &request.vsock_override {
        snapshot = snapshot.vsock_path(&change.uds_path).at("vsock_override")?;
    }
    if request.clock_realtime {
        snapshot = snapshot.advance_clock().at("clock_realtime")?;
    }
    Ok(snapshot)
}

/// What a client would have sent to get this machine, less its kernel.
pub fn settings(machine: &Machine) -> Settings {
    let mut settings = Settings::default();
    settings.machine_config = model::Machine {
        vcpu_count: machine.cpus,
        mem_size_mib: machine.memory_mib,
        smt: machine.has_smt,
        track_dirty_pages: machine.tracks_dirty_pages,
        ..Default::default()
    };
    settings.pmu = pmu(&machine.pmu);
    settings.own = own::of(machine);
    machine
        .drives
        .iter()
        .for_each(|it| settings.record(Setting::Drive(drive(it))));
    settings.network_interfaces = machine.interfaces.iter().map(interface).collect();
    settings.vsock = machine.vsock.as_ref().map(|vsock| model::Vsock {
        vsock_id: None,
        guest_cid: vsock.guest_cid,
        uds_path: vsock.uds_path.clone(),
    });
    settings.entropy = machine.entropy.map(|entropy| model::Entropy {
        rate_limiter: limiter(entropy.limit),
    });
    settings.balloon = machine.balloon.map(|balloon| {
        let seconds = balloon
            .statistics_interval
            .map_or(0, |it| it.as_secs().max(1));
        model::Balloon {
            amount_mib: balloon.target_mib,
            deflate_on_oom: balloon.deflate_on_oom,
            stats_polling_interval_s: seconds.try_into().unwrap_or(u16::MAX),
            free_page_hinting: false,
            free_page_reporting: balloon.free_page_reporting,
        }
    });
    settings
}

fn drive(drive: &tallyvm::Drive) -> model::Drive {
    model::Drive {
        drive_id: drive.id.clone(),
        partuuid: drive.partuuid.clone(),
        is_root_device: drive.root,
        cache_type: match drive.cache {
            Cache::Unsafe => CacheType::Unsafe,
            _ => CacheType::Writeback,
        },
        is_read_only: Some(drive.read_only),
        path_on_host: Some(drive.path.clone()),
        rate_limiter: limiter(drive.limit),
        io_engine: None,
        socket: None,
    }
}

fn interface(interface: &tallyvm::Interface) -> model::Interface {
    model::Interface {
        iface_id: interface.id.clone(),
        host_dev_name: interface.tap.clone(),
        guest_mac: interface.mac.map(|mac| mac.to_string()),
        mtu: interface.mtu,
        rx_rate_limiter: limiter(interface.receive_limit),
        tx_rate_limiter: limiter(interface.transmit_limit),
    }
}

fn limiter(limit: RateLimit) -> Option<model::RateLimiter> {
    let bucket = |bucket: tallyvm::TokenBucket| model::TokenBucket {
        size: bucket.size,
        one_time_burst: Some(bucket.one_time_burst).filter(|&burst| burst > 0),
        refill_time: bucket
            .refill_time
            .as_millis()
            .try_into()
            .unwrap_or(u64::MAX),
    };
    let change = model::RateLimiter {
        bandwidth: limit.bytes.map(bucket),
        ops: limit.operations.map(bucket),
    };
    let mut limiter = None;
    model::RateLimiter::patch(&mut limiter, Some(change));
    limiter
}

fn pmu(request: &Request) -> model::Pmu {
    let (mode, nmi_policy) = match request.mode {
        Mode::Kvm => (PmuMode::Pmu, None),
        Mode::Passthrough => (PmuMode::PmuPassthrough, None),
        Mode::NmiPassthrough(Policy::OnDemand) => {
            (PmuMode::NmiPassthrough, Some(NmiPolicy::OnDemand))
        }
        Mode::NmiPassthrough(_) => (PmuMode::NmiPassthrough, None),
        _ => (PmuMode::None, None),
    };
    let names = |events: &[_]| Some(events.iter().map(ToString::to_string).collect());
    let (allow, deny) = match &request.filter {
        Some(Filter::Allow(events)) => (names(events), None),
        Some(Filter::Deny(events)) => (None, names(events)),
        _ => (None, None),
    };
    let gp = request.counters.general;
    let fixed = request.counters.fixed;
    model::Pmu {
        mode,
        nmi_policy,
        counters: gp.or(fixed).map(|_| model::PmuCounters { gp, fixed }),
        msrs: request.msrs.map(|groups| {
            let all = [
                groups.counters.then_some(MsrGroup::Counters),
                groups.globals.then_some(MsrGroup::Globals),
                groups.selectors.then_some(MsrGroup::Selectors),
            ];
            all.into_iter().flatten().collect()
        }),
        allow,
        deny,
        lbr: request.lbr,
    }
}
