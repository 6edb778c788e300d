//! A profile's call stacks by name, and their flame graph.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use inferno::flamegraph;

use super::Profile;
use super::processes::Processes;
use super::records::{Context, Frame, Meaning};
use super::symbols::Symbols;
use crate::Vm;
use crate::error::{Error, Result};

const KERNEL_SYMBOLS: &[u8] = b"/proc/kallsyms";
const UNKNOWN: &str = "[unknown]";
/// Stands for the callers that the guest's kernel has left out.
const TRUNCATED: &str = "[truncated]";
/// The most files to read symbols from, and their size together.
const MAX_FILES: usize = 256;
const MAX_FILE_BYTES: usize = 1 << 30;
/// So that a flame graph's sums cannot overflow. A real profile stays far below it.
const MAX_WEIGHT: u64 = 1 << 56;

/// A profile's call stacks, by the names of their functions.
///
/// ```no_run
/// # use tallyvm::{Command, Sampling};
/// # fn example(vm: &tallyvm::Vm) -> Result<(), Box<dyn std::error::Error>> {
/// let output = vm.run(&Command::new("work").sample(Sampling::new("cycles")))?;
/// let stacks = output.profile.ok_or("no profile")?.stacks(vm)?;
/// stacks.write_flame_graph("work", std::fs::File::create("work.svg")?)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Stacks {
    weights: BTreeMap<Vec<Arc<str>>, u64>,
    /// What the profile lacks, if anything.
    warning: Option<String>,
}

impl Profile {
    /// Names the functions, from the files of the guest that was sampled, which must still run.
    /// A function without a symbol gets its file's name in brackets, and a stack that was cut
    /// starts with `[truncated]`.
    pub fn stacks(&self, vm: &Vm) -> Result<Stacks> {
        self.stacks_from(&mut |path| match vm.read_file(path) {
            Err(Error::GuestFile { .. }) => Ok(Vec::new()),
            result => result,
        })
    }

    pub(super) fn stacks_from(
        &self,
        read: &mut dyn FnMut(&Path) -> Result<Vec<u8>>,
    ) -> Result<Stacks> {
        let mut processes = Processes::default();
        let mut names = Names::default();
        let mut weights = BTreeMap::new();
        let mut room = MAX_WEIGHT;
        for record in self.in_order() {
            processes.follow(&record.meaning);
            let Meaning::Sample {
                process,
                period,
                stack,
            } = record.meaning
            else {
                continue;
            };
            let mut frames = Vec::new();
            for Frame { context, address } in stack.frames() {
                let place = match context {
                    Context::Kernel => Some((KERNEL_SYMBOLS, address)),
                    Context::User => processes.locate(process, address),
                    Context::Other => None,
                };
                frames.push(match place {
                    Some((file, place)) => names.at(file, place, read)?,
                    None => names.shared(UNKNOWN),
                });
            }
            if self.is_cut(stack) {
                frames.push(names.shared(TRUNCATED));
            }
            let name = processes.name(process).unwrap_or(UNKNOWN.as_bytes());
            frames.push(names.shared(&String::from_utf8_lossy(&name[..name.len().min(16)])));
            frames.reverse();
            let weight = period.min(room);
            room -= weight;
            *weights.entry(frames).or_default() += weight;
        }
        let warning = self.warning();
        Ok(Stacks { weights, warning })
    }

    /// For the flame graph, which is passed around without the messages that came with it.
    fn warning(&self) -> Option<String> {
        let mut gaps = Vec::new();
        if let count @ 1.. = self.lost() {
            gaps.push(format!("{count} samples were lost"));
        }
        if self.throttles() > 0 {
            gaps.push("sampling was throttled".into());
        }
        if let count @ 1.. = self.cut_stacks() {
            gaps.push(format!("{count} stacks were cut"));
        }
        if self.is_truncated() {
            gaps.push("the recording was cut short".into());
        }
        (!gaps.is_empty()).then(|| format!("Incomplete: {}", gaps.join(", ")))
    }
}

#[derive(Default)]
struct Names<'a> {
    files: HashMap<&'a [u8], Symbols>,
    bytes_read: usize,
    by_place: HashMap<(&'a [u8], u64), Arc<str>>,
    by_text: HashMap<String, Arc<str>>,
}

impl<'a> Names<'a> {
    fn at(
        &mut self,
        file: &'a [u8],
        place: u64,
        read: &mut dyn FnMut(&Path) -> Result<Vec<u8>>,
    ) -> Result<Arc<str>> {
        if let Some(name) = self.by_place.get(&(file, place)) {
            return Ok(Arc::clone(name));
        }
        let path = Path::new(OsStr::from_bytes(file));
        let has_room = self.files.len() < MAX_FILES && self.bytes_read < MAX_FILE_BYTES;
        if has_room && path.is_absolute() && !self.files.contains_key(file) {
            let bytes = read(path)?;
            self.bytes_read += bytes.len();
            let symbols = match file {
                KERNEL_SYMBOLS => Symbols::of_kallsyms(&bytes),
                _ => Symbols::of_elf(&bytes),
            };
            self.files.insert(file, symbols);
        }
        let symbol = self.files.get(file).and_then(|it| it.name(place));
        let name = self.shared(&match (file, symbol) {
            // The mark that flame graphs have for the kernel's functions.
            (KERNEL_SYMBOLS, symbol) => format!("{}_[k]", symbol.as_deref().unwrap_or("[kernel]")),
            (_, Some(symbol)) => symbol,
            (_, None) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                format!("[{:.255}]", name.trim_matches(['[', ']']))
            }
        });
        self.by_place.insert((file, place), Arc::clone(&name));
        Ok(name)
    }

    /// Replaces what would end a frame or a line, or is not allowed in XML.
    fn shared(&mut self, text: &str) -> Arc<str> {
        let is_special =
            |c: char| c == ';' || c.is_control() || ['\u{fffe}', '\u{ffff}'].contains(&c);
        let clean = || {
            let mut text = text.replace(is_special, "?").trim().to_owned();
            // A last word that is a number would pass for a weight.
            if text
                .rsplit(' ')
                .next()
                .is_none_or(|word| word.is_empty() || word.parse::<f64>().is_ok())
            {
                text.push('_');
            }
            text.into()
        };
        Arc::clone(self.by_text.entry(text.into()).or_insert_with(clean))
    }
}

impl Stacks {
    /// Each stack, from the program's name to the innermost function, with the events counted there.
    pub fn iter(&self) -> impl Iterator<Item = (Vec<&str>, u64)> {
        self.weights
            .iter()
            .map(|(frames, weight)| (frames.iter().map(|it| &**it).collect(), *weight))
    }

    /// Writes a line for each stack, in the folded form that speedscope and flame graph tools read.
    pub fn write_folded(&self, mut to: impl Write) -> io::Result<()> {
        self.lines().try_for_each(|line| writeln!(to, "{line}"))?;
        to.flush()
    }

    /// Writes a flame graph as an SVG file, which can be zoomed and searched in a browser.
    /// If samples are missing, its subtitle says so. It fails if there is no stack.
    pub fn write_flame_graph(&self, title: &str, to: impl Write) -> io::Result<()> {
        let mut options = flamegraph::Options::default();
        options.title = title.replace(char::is_control, " ");
        options.subtitle = self.warning.clone();
        options.count_name = "events".into();
        options.hash = true;
        let lines = Vec::from_iter(self.lines());
        flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), to)
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        (self.iter()).map(|(frames, weight)| format!("{} {weight}", frames.join(";")))
    }
}

#[cfg(any(test, feature = "fuzzing"))]
#[allow(clippy::unwrap_used, reason = "a panic is how it reports")]
pub fn exercise(profile: &Profile) {
    let stacks = (profile.stacks_from(&mut |_| Ok(profile.records.clone()))).unwrap();
    assert!(stacks.lines().all(|line| !line.contains(char::is_control)));
    _ = stacks.write_flame_graph("", io::sink());
}
