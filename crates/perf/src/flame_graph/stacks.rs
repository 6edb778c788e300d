//! Named call stacks, and the formats that they are written in.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use inferno::flamegraph;

/// A profile's call stacks, with the names of their functions. A profile's `stacks` method makes them.
///
/// ```no_run
/// # fn example(stacks: &tallyvm_perf::Stacks) -> std::io::Result<()> {
/// for (frames, events) in stacks.iter() {
///     println!("{events} in {}", frames.join(" > "));
/// }
/// stacks.write_flame_graph("work", std::fs::File::create("work.svg")?)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Stacks {
    pub(super) weights: BTreeMap<Vec<Arc<str>>, u64>,
    /// Says what the profile lacks, if anything.
    pub(super) warning: Option<String>,
}

impl Stacks {
    /// Returns each distinct stack, with the number of events that its samples stand for.
    ///
    /// A stack starts with the program's name and ends with the innermost function.
    pub fn iter(&self) -> impl Iterator<Item = (Vec<&str>, u64)> {
        self.weights
            .iter()
            .map(|(frames, weight)| (frames.iter().map(Arc::as_ref).collect(), *weight))
    }

    /// Writes a line for each stack, in the folded format that speedscope and flame graph tools read.
    pub fn write_folded(&self, mut to: impl Write) -> io::Result<()> {
        for line in self.lines() {
            writeln!(to, "{line}")?;
        }
        to.flush()
    }

    /// Writes a flame graph as an SVG file, which can be zoomed and searched in a browser.
    ///
    /// If samples are missing, the graph's subtitle says so. This fails if there are no stacks.
    pub fn write_flame_graph(&self, title: &str, to: impl Write) -> io::Result<()> {
        let mut options = flamegraph::Options::default();
        options.title = title.replace(char::is_control, " ");
        options.subtitle = self.warning.clone();
        options.count_name = "events".into();
        options.hash = true;
        let lines = Vec::from_iter(self.lines());
        flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), to)
    }

    pub(crate) fn lines(&self) -> impl Iterator<Item = String> {
        self.iter()
            .map(|(frames, weight)| format!("{} {weight}", frames.join(";")))
    }
}
