//! The comparison with Firecracker. `docs/beside-firecracker.md` has its method.
//!
//! [`run`] boots one simulated host, on which the runner starts again and calls [`run_inner`].

mod api;
mod guest;
mod image;
mod resident;
mod restore;
mod table;
mod vmm;

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use tallyvm_lab::{HostKind, Lab, Run};

use crate::progress::{Progress, STEP_PREFIX};
use table::Table;
use vmm::Vmm;

const RUNS: usize = 3;

/// Compares the Firecracker at that path with this checkout's tallyvm. Returns the report.
pub fn run(firecracker: &Path) -> Result<String> {
    fs::metadata(firecracker).with_context(|| {
        format!(
            "cannot find {}; give Firecracker's binary",
            firecracker.display()
        )
    })?;
    let lab = Lab::from_env()?;
    let directory = tempfile::tempdir()?;
    let root_disk = image::build(&lab, directory.path())?;

    let mut run = Run::new(["bench-runner", "--inner", "--firecracker=/bin/firecracker"]);
    // The kernel that Firecracker's users have. The meter counts one CPU, so all work must be there.
    (run.host, run.cpus) = (HostKind::Emulated, 1);
    run.placed_files.extend([
        ("/bin/bench-runner".into(), env::current_exe()?),
        ("/bin/firecracker".into(), firecracker.into()),
        (guest::ROOT_DISK.into(), root_disk),
    ]);
    let report = crate::lab::output_of(&lab, run, &Progress::new(2 * RUNS))?;
    Ok(String::from_utf8(report)?)
}

/// Measures both on the simulated host that this runs on. Returns the report.
pub fn run_inner(firecracker: &Path) -> Result<String> {
    let vmms = [
        Vmm::at(firecracker.into())?,
        Vmm::at(which::which("tallyvm")?)?,
    ];
    let network = guest::Network::new()?;
    let mut table = Table::default();
    for _ in 0..RUNS {
        for (column, vmm) in vmms.iter().enumerate() {
            eprintln!("{STEP_PREFIX}{}", vmm.version);
            let figures = [
                vmm.explain(api::urgently(|| api::measure(vmm)))?,
                guest::measure(vmm, &network)?,
                vmm.explain(restore::measure(vmm, &network))?,
            ];
            table.add(column, figures.concat());
        }
    }
    Ok(table.text(vmms.map(|vmm| vmm.version)))
}
