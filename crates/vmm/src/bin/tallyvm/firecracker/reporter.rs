//! What goes into the log and the metrics, and when.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tallyvm::Vm;
use tallyvm_api::log::{BOOT_TIMER, Level, Log};
use tallyvm_api::{Fault, Metrics, Settings, Totals};

use super::console;
use super::flags::Flags;

const FLUSH_PERIOD: Duration = Duration::from_secs(60);

pub struct Reporter {
    pub log: Arc<Log>,
    pub metrics: Metrics,
    pub console: Arc<console::Counts>,
    next_flush: Option<Instant>,
}

impl Reporter {
    pub fn new(instance_id: &str) -> Result<Self, Fault> {
        Ok(Self {
            log: Arc::new(Log::new(instance_id, console::output()?)),
            metrics: Metrics::default(),
            console: Arc::default(),
            next_flush: None,
        })
    }

    /// Records how long it took to get here from the start of the jailer.
    pub fn note_startup(&mut self, flags: &Flags) {
        if let Some(start) = flags.start_time_us {
            let time = micros(ClockId::Monotonic).saturating_sub(start);
            (self.metrics).set("api_server", "process_startup_time_us", time);
        }
        if let Some(start) = flags.start_time_cpu_us {
            let own = micros(ClockId::ProcessCPUTime).saturating_sub(start);
            let time = own.saturating_add(flags.parent_cpu_time_us.unwrap_or(0));
            (self.metrics).set("api_server", "process_startup_time_cpu_us", time);
        }
    }

    /// Runs `work` and, if it succeeds, records its duration under `names`.
    pub fn time(
        &mut self,
        names: [&'static str; 2],
        work: impl FnOnce() -> tallyvm::Result<()>,
    ) -> tallyvm::Result<()> {
        let start = micros(ClockId::Monotonic);
        work()?;
        let time = micros(ClockId::Monotonic) - start;
        (names.into_iter()).for_each(|name| self.metrics.set("latencies_us", name, time));
        Ok(())
    }

    /// A function that logs the time since now, in the words that Firecracker's users search for.
    pub fn boot_timer(&self) -> impl Fn() + use<> {
        let now = || [ClockId::Monotonic, ClockId::ProcessCPUTime].map(micros);
        let (log, start) = (Arc::clone(&self.log), now());
        let logged = std::sync::Once::new();
        // Once, or a guest could fill the host's disk.
        move || {
            logged.call_once(|| {
                let end = now();
                let (wall, cpu) = (end[0] - start[0], end[1] - start[1]);
                let (wall_ms, cpu_ms) = (wall / 1000, cpu / 1000);
                let message = format_args!(
                    "Guest-boot-time = {wall:>6} us {wall_ms} ms, {cpu:>6} CPU us {cpu_ms} CPU ms"
                );
                log.write(Level::Info, BOOT_TIMER, message);
            });
        }
    }

    /// Writes the metrics at boot and every minute. Returns how long until the next time.
    pub fn keep_time(&mut self, vm: &Vm, settings: &Settings) -> Option<Duration> {
        let now = self.metrics.is_configured().then(Instant::now)?;
        if self.next_flush.is_none_or(|due| due <= now) {
            self.next_flush = Some(now + FLUSH_PERIOD);
            // A line that is missed is counted in the next.
            _ = self.flush(vm, settings);
        }
        self.next_flush.map(|due| due - now)
    }

    pub fn flush(&mut self, vm: &Vm, settings: &Settings) -> Result<(), Fault> {
        if !self.metrics.is_configured() {
            return Ok(());
        }
        let mut totals = machine_totals(vm, settings)?;
        totals.add("logger", "missed_log_count", self.log.missed());
        totals.add("uart", "write_count", self.console.written.load(Relaxed));
        let dropped = self.console.dropped.load(Relaxed);
        totals.add("uart", "missed_write_count", dropped);
        self.metrics.flush(totals)
    }
}

fn machine_totals(vm: &Vm, settings: &Settings) -> Result<Totals, Fault> {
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
        let (rx, tx) = (statistics.received, statistics.transmitted);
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
    for vcpu in vm.vcpus() {
        (vcpu.statistics().read()?.named())
            .for_each(|(name, count)| totals.add("pmu", name, count));
    }
    Ok(totals)
}

fn micros(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}
