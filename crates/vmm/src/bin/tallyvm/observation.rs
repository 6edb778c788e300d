//! `tallyvm run --observe` and `--observe-flamegraph`.

use std::path::PathBuf;

use tallyvm::{ObserverScope, Result, Vm};

use crate::args::Run;
use crate::destination::Destination;
use crate::notify::notify;
use crate::outside_profile;
use crate::overlap::OutputPath;

pub fn output_paths(arguments: &Run) -> Vec<OutputPath<'_>> {
    let flags = [
        ("--observe", &arguments.observe),
        ("--observe-flamegraph", &arguments.observe_flamegraph),
    ];
    let given = flags
        .into_iter()
        .filter_map(|(flag, path)| Some(OutputPath::new(flag, path.as_ref()?)));
    given.collect()
}

/// The files for what is observed.
pub struct Destinations {
    report: Option<Destination>,
    flame_graph: Option<Destination>,
}

impl Destinations {
    pub fn new(arguments: &Run) -> Result<Self> {
        let open = |path: &Option<PathBuf>| path.as_deref().map(Destination::new).transpose();
        Ok(Self {
            report: open(&arguments.observe)?,
            flame_graph: open(&arguments.observe_flamegraph)?,
        })
    }

    /// How closely the guest must be watched, if at all.
    pub fn scope(&self) -> Option<ObserverScope> {
        match (&self.report, &self.flame_graph) {
            (Some(_), _) => Some(ObserverScope::Syscalls),
            (None, Some(_)) => Some(ObserverScope::Samples),
            (None, None) => None,
        }
    }

    /// Writes what has been observed of a machine that has ended.
    pub fn write(self, vm: &Vm) -> Result<()> {
        let Some(report) = vm.observed()? else {
            return Ok(());
        };
        if let Some(destination) = self.report {
            if report.is_partial() {
                let path = destination.path.display();
                notify(format!(
                    "the observer's tables were full, so {path} lacks some of the guest's work"
                ));
            }
            destination
                .write(|file| writeln!(file, "{}", serde_json::to_string_pretty(&report)?))?;
        }
        self.flame_graph
            .map_or(Ok(()), |it| outside_profile::write(&report, it))
    }
}
