//! A machine's statistics, under the names of Firecracker's metrics.

use tallyvm::Vm;
use tallyvm::pmu::Metered;
use tallyvm_api::{Fault, Settings, Totals};

pub fn of(vm: &Vm, settings: &Settings) -> Result<Totals, Fault> {
    let mut totals = Totals::default();
    for id in settings.drives.iter().map(|drive| &drive.drive_id) {
        let drive = vm.drive_statistics(id)?;
        for (name, count) in [
            ("read_count", drive.reads),
            ("read_bytes", drive.read_bytes),
            ("write_count", drive.writes),
            ("write_bytes", drive.written_bytes),
            ("flush_count", drive.flushes),
            (
                "invalid_reqs_count",
                drive.invalid_requests + drive.host_errors,
            ),
            ("rate_limiter_throttled_events", drive.throttled),
            ("update_count", drive.updates),
        ] {
            totals.add_for_device("block", id, name, count);
        }
    }
    for id in settings.network_interfaces.iter().map(|it| &it.iface_id) {
        let statistics = vm.interface_statistics(id)?;
        let rx = statistics.received;
        let tx = statistics.transmitted;
        for (name, count) in [
            ("rx_packets_count", rx.packets),
            ("rx_bytes_count", rx.bytes),
            ("rx_fails", rx.malformed),
            ("tap_read_fails", rx.host_errors),
            ("rx_rate_limiter_throttled", rx.throttled),
            ("tx_packets_count", tx.packets),
            ("tx_bytes_count", tx.bytes),
            ("tx_malformed_frames", tx.malformed),
            ("tap_write_fails", tx.host_errors),
            ("tx_rate_limiter_throttled", tx.throttled),
        ] {
            totals.add_for_device("net", id, name, count);
        }
    }
    if settings.vsock.is_some() {
        let vsock = vm.vsock_statistics()?;
        for (name, count) in [
            ("conns_added", vsock.connections_opened),
            ("conns_removed", vsock.connections_closed),
            ("rx_packets_count", vsock.packets_to_guest),
            ("rx_bytes_count", vsock.bytes_to_guest),
            ("tx_packets_count", vsock.packets_from_guest),
            ("tx_bytes_count", vsock.bytes_from_guest),
        ] {
            totals.add("vsock", name, count);
        }
    }
    if settings.entropy.is_some() {
        let entropy = vm.entropy_statistics()?;
        for (name, count) in [
            ("entropy_event_count", entropy.requests),
            ("entropy_bytes", entropy.bytes),
            ("entropy_rate_limiter_throttled", entropy.throttled),
        ] {
            totals.add("entropy", name, count);
        }
    }
    for vcpu in vm.vcpus() {
        vcpu.statistics()
            .read()?
            .named()
            .for_each(|(name, count)| totals.add("pmu", name, count));
        for (name, count) in vcpu.statistics().read_optional()? {
            // It is a peak, which cannot be summed.
            if name != "ple_longest_run" {
                totals.add("kvm", name, count);
            }
        }
    }
    Ok(totals)
}

pub fn add_metered(totals: &mut Totals, metered: Option<Metered>) {
    for (name, count) in metered.into_iter().flat_map(Metered::named) {
        totals.add("meter", name, count);
    }
}
