//! A profile's call stacks by name, and their flame graph.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use inferno::flamegraph;
use perf_event_open_sys::bindings::PERF_CONTEXT_MAX;

use super::Profile;
use super::processes::Processes;
use super::records::Meaning;
use super::symbols::Symbols;
use crate::Vm;
use crate::error::{Error, Result};

const KERNEL_SYMBOLS: &[u8] = b"/proc/kallsyms";
const UNKNOWN: &str = "[unknown]";
/// The most files to read symbols from, and their size together.
const MAX_FILES: usize = 256;
const MAX_FILE_BYTES: usize = 1 << 30;
/// Linux's own default.
const MAX_DEPTH: usize = 127;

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
pub struct Stacks(BTreeMap<Vec<Arc<str>>, u64>);

impl Profile {
    /// Names the functions, from the files of the guest that was sampled, which must still run.
    /// A function without a symbol gets its file's name in brackets.
    pub fn stacks(&self, vm: &Vm) -> Result<Stacks> {
        self.stacks_from(&mut |path| match vm.read_file(path) {
            Err(Error::GuestFile { .. }) => Ok(Vec::new()),
            result => result,
        })
    }

    fn stacks_from(&self, read: &mut dyn FnMut(&Path) -> Result<Vec<u8>>) -> Result<Stacks> {
        let (mut processes, mut stacks) = (Processes::default(), Stacks::default());
        let mut names = Names::default();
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
            for address in calls(stack.iter().copied().map(u64::from_le_bytes)) {
                frames.push(match address.cast_signed() {
                    ..0 => names.at(KERNEL_SYMBOLS, address, read)?,
                    _ => match processes.locate(process, address) {
                        Some((path, offset)) => names.at(path, offset, read)?,
                        None => names.shared(UNKNOWN),
                    },
                });
            }
            let name = processes.name(process).unwrap_or(UNKNOWN.as_bytes());
            frames.push(names.shared(&String::from_utf8_lossy(&name[..name.len().min(16)])));
            frames.reverse();
            let weight = stacks.0.entry(frames).or_default();
            // So that a flame graph's sums cannot overflow.
            *weight += period.min(u32::MAX.into());
        }
        Ok(stacks)
    }
}

/// Leaves out the markers before the kernel's and the user's part, and turns each return address
/// into one within its call.
fn calls(stack: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    let mut is_innermost = true;
    let adjust = move |address: u64| {
        let was_innermost = std::mem::replace(&mut is_innermost, address >= PERF_CONTEXT_MAX);
        (!is_innermost).then(|| address.saturating_sub((!was_innermost).into()))
    };
    stack.filter_map(adjust).take(MAX_DEPTH)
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
        (self.0.iter()).map(|(frames, weight)| (frames.iter().map(|it| &**it).collect(), *weight))
    }

    /// Writes a line for each stack, in the folded form that speedscope and flame graph tools read.
    pub fn write_folded(&self, mut to: impl Write) -> io::Result<()> {
        self.lines().try_for_each(|line| writeln!(to, "{line}"))?;
        to.flush()
    }

    /// Writes a flame graph as an SVG file, which can be zoomed and searched in a browser.
    /// It fails if there is no stack.
    pub fn write_flame_graph(&self, title: &str, to: impl Write) -> io::Result<()> {
        let mut options = flamegraph::Options::default();
        options.title = title.replace(char::is_control, " ");
        options.count_name = "events".into();
        options.hash = true;
        let lines = Vec::from_iter(self.lines());
        flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), to)
    }

    fn lines(&self) -> impl Iterator<Item = String> {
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

#[cfg(test)]
mod tests {
    use perf_event_open_sys::bindings as perf;

    use super::*;

    const PARENT: u64 = 7;
    const CHILD: u64 = 8;

    fn record(kind: u32, words: &[u64], text: &str, trailer: &[u64]) -> Vec<u8> {
        let mut body = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        if !text.is_empty() {
            body.extend(text.bytes());
            body.resize((body.len() + 1).next_multiple_of(8), 0);
        }
        body.extend(trailer.iter().flat_map(|word| word.to_le_bytes()));
        let misc = u64::from(perf::PERF_RECORD_MISC_COMM_EXEC);
        let header = u64::from(kind) | misc << 32 | (8 + body.len() as u64) << 48;
        [&header.to_le_bytes(), &body[..]].concat()
    }

    /// A child's sample arrives ahead of what explains it, as another CPU's can.
    fn profile(name: &str) -> Profile {
        let (kernel, user) = (perf::PERF_CONTEXT_KERNEL, perf::PERF_CONTEXT_USER);
        let stack = [
            kernel,
            0xffff_ffff_8100_0010,
            0xffff_ffff_8100_0010,
            user,
            0x1000,
            0x9000,
        ];
        let mut profile = Profile::new(&[], usize::MAX);
        for bytes in [
            record(perf::PERF_RECORD_SAMPLE, &[0, CHILD, 4, 500, 6], "", &stack),
            record(perf::PERF_RECORD_COMM, &[PARENT], name, &[PARENT, 1]),
            record(
                perf::PERF_RECORD_MMAP,
                &[PARENT, 0x1000, 0x1000, 0],
                "/lib/a.so",
                &[PARENT, 2],
            ),
            record(
                perf::PERF_RECORD_FORK,
                &[PARENT << 32 | CHILD, 0, 3],
                "",
                &[PARENT, 3],
            ),
        ] {
            profile.extend(&bytes);
        }
        profile
    }

    fn stacks(name: &str) -> Stacks {
        let kallsyms = b"ffffffff81000000 T caller\nffffffff81000010 T callee\n";
        (profile(name).stacks_from(&mut |_| Ok(kallsyms.into()))).unwrap()
    }

    #[test]
    fn a_child_has_its_parents_name_and_files() {
        let lines = Vec::from_iter(stacks("sh").lines());
        assert_eq!(lines, ["sh;[unknown];[a.so];caller_[k];callee_[k] 500"]);
    }

    #[test]
    fn names_and_titles_stay_text() {
        let mut svg = Vec::new();
        (stacks("<b>;\n&").write_flame_graph("<i>\x01", &mut svg)).unwrap();
        let svg = String::from_utf8(svg).unwrap();
        assert!(svg.contains("&lt;b&gt;??&amp; (500 events") && svg.contains("&lt;i&gt;"));
        assert!(!svg.contains("<b>") && !svg.contains("<i>") && !svg.contains('\x01'));
    }

    #[test]
    fn damaged_records_do_no_harm() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let mut profile = profile("sh");
            let place = random.usize(..profile.records.len());
            profile.records[place] = random.u8(..);
            super::super::exercise(&profile);
        }
    }
}
