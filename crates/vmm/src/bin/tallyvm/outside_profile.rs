//! The flame graph of a guest that has been watched from outside.

use inferno::flamegraph::{self, Options};
use tallyvm::observe::Report;
use tallyvm::{Error, Result};

use crate::destination::Destination;
use crate::notify::notify;

const NO_NAMES: &str = "the kernel's functions are not named, because its symbols were not found";
const PARTIAL: &str =
    "some of the guest's work is missing, because the observer's tables were full";

pub fn write(report: &Report, destination: Destination) -> Result<()> {
    let stacks = report.folded_stacks();
    if stacks.is_empty() {
        return Err(Error::Config(format!(
            "no sample found the guest at work, so {} was not written; watch it for longer",
            destination.path.display()
        )));
    }
    let lacks_names = !report.has_kernel_names && stacks.iter().any(|it| it.contains(";[kernel]"));
    let warnings = [
        lacks_names.then_some(NO_NAMES),
        report.is_partial().then_some(PARTIAL),
    ];
    let mut notes = Vec::from_iter(warnings.into_iter().flatten().map(String::from));
    notes.iter().for_each(notify);
    notes.insert(
        0,
        format!("{} idle samples are left out", report.idle_samples),
    );

    let mut options = Options::default();
    options.title = "The guest's processes, sampled from outside".into();
    options.subtitle = Some(notes.join("; "));
    options.hash = true;
    let lines = stacks.iter().map(String::as_str);
    destination.write(|file| flamegraph::from_lines(&mut options, lines, file))
}
