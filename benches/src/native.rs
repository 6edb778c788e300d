//! Measuring the host that the runner is on, be it real or simulated.

use anyhow::Result;

use crate::benchmarks::Step;
use crate::host::Host;
use crate::results::{self, Boot, Measurement, Outcome, Results, VERSION};
use crate::site::Site;

/// Takes each step that this host offers, pinned to `cpu` or a CPU of its choice. Each has
/// guests of its own, so that no figure depends on what ran before.
pub fn run(steps: &[Step], cpu: Option<usize>, starting: &dyn Fn(&str)) -> Result<Results> {
    let host = Host::examine()?;
    let cpu = host.cpu(cpu)?;
    let measurements = steps.iter().map(|&(benchmark, mode)| {
        starting(&format!("{}, {mode}", benchmark.name));
        Measurement {
            benchmark: benchmark.name.into(),
            mode,
            outcome: match host.offers(benchmark, mode) {
                Err(reason) => Outcome::Unavailable(format!("{reason:#}")),
                Ok(()) => Site::new(&host.tools, benchmark, mode, cpu)
                    .and_then(|site| (benchmark.run_on_host)(&site))
                    .map_or_else(
                        |error| Outcome::Failed(format!("{error:#}")),
                        Outcome::Figures,
                    ),
            },
        }
    });
    Ok(Results {
        version: VERSION,
        simulated: host.is_simulated,
        machine: host.machine(),
        boots: vec![Boot {
            date: results::now(),
            kernel: host.kernel(),
            patched: host.is_patched(),
            tallyvm: env!("CARGO_PKG_VERSION").into(),
            cpu,
            tests: None,
            measurements: measurements.collect(),
        }],
    })
}
