//! What goes into the log and the metrics, and when.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tallyvm::Vm;
use tallyvm_api::log::{API, BOOT_TIMER, Level, Log};
use tallyvm_api::{Fault, Metrics, Reply, Settings};

use super::flags::Flags;
use super::stdout::Stdout;
use super::{console, totals};

const FLUSH_PERIOD: Duration = Duration::from_secs(60);

pub struct Reporter {
    pub log: Arc<Log>,
    pub metrics: Metrics,
    pub console: Arc<console::Counts>,
    next_flush: Option<Instant>,
}

impl Reporter {
    pub fn new(instance_id: &str, stdout: Stdout) -> Self {
        Self {
            log: Arc::new(Log::new(instance_id, stdout)),
            metrics: Metrics::default(),
            console: Arc::default(),
            next_flush: None,
        }
    }

    /// Records how long it took to get here from the start of the jailer.
    pub fn note_startup(&mut self, flags: &Flags) {
        if let Some(start) = flags.start_time_us {
            let time = micros(ClockId::Monotonic).saturating_sub(start);
            self.metrics
                .set("api_server", "process_startup_time_us", time);
        }
        if let Some(start) = flags.start_time_cpu_us {
            let own = micros(ClockId::ProcessCPUTime).saturating_sub(start);
            let time = own.saturating_add(flags.parent_cpu_time_us.unwrap_or(0));
            self.metrics
                .set("api_server", "process_startup_time_cpu_us", time);
        }
    }

    pub fn log_reply(&self, request: impl Display, reply: &Reply) {
        match reply {
            Ok(_) => self
                .log
                .write(Level::Info, API, format_args!("{request}: done")),
            Err(fault) => self
                .log
                .write(Level::Error, API, format_args!("{request}: {fault}")),
        }
    }

    pub fn note_duration(&mut self, names: [&'static str; 2], start: Instant) {
        let time = start.elapsed().as_micros().try_into().unwrap_or(u64::MAX);
        names
            .into_iter()
            .for_each(|name| self.metrics.set("latencies_us", name, time));
    }

    /// A function that logs the time since now, in the words that Firecracker's users search for.
    pub fn boot_timer(&self) -> impl Fn() + use<> {
        let now = || [ClockId::Monotonic, ClockId::ProcessCPUTime].map(micros);
        let log = Arc::clone(&self.log);
        let start = now();
        let logged = std::sync::Once::new();
        // Once, or a guest could fill the host's disk.
        move || {
            logged.call_once(|| {
                let end = now();
                let wall = end[0] - start[0];
                let cpu = end[1] - start[1];
                let wall_ms = wall / 1000;
                let cpu_ms = cpu / 1000;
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
        let mut totals = totals::of(vm, settings)?;
        // Not the machine's totals, or a clone's first line would repeat its snapshot's.
        totals::add_metered(&mut totals, vm.metered_since_start()?);
        totals.add("logger", "missed_log_count", self.log.missed());
        totals.add("uart", "write_count", self.console.written.load(Relaxed));
        let dropped = self.console.dropped.load(Relaxed);
        totals.add("uart", "missed_write_count", dropped);
        self.metrics.flush(totals)
    }
}

/// The first call looks for the vDSO, which the sandbox would not allow.
fn micros(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}
