//! `tallyvm image`, and the image of a run.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tallyvm::image::{self, Cache, Entry, Image, Progress};
use tallyvm::{Error, Result};

use crate::args::{ImageAction, Run};
use crate::guest_kernel::cache_directory;
use crate::remedy::describe;
use crate::streams::Blocking;

/// As many digits as Docker shows.
const SHORT_ID: usize = 12;

/// Gets the run's image, if it names one, and completes its command as Docker would.
pub fn resolve(arguments: &mut Run) -> Result<()> {
    let Some(reference) = &arguments.image_reference else {
        return Ok(());
    };
    let cache = cache()?;
    let image = with_progress_bar(reference, |progress| cache.get(reference, progress))?;
    let mut words: Vec<OsString> = match &arguments.entrypoint {
        None => image.entrypoint.iter().map(Into::into).collect(),
        Some(none) if none.is_empty() => Vec::new(),
        Some(program) => vec![program.clone()],
    };
    if arguments.program.is_empty() && arguments.entrypoint.is_none() {
        words.extend(image.command.iter().map(Into::into));
    }
    words.append(&mut arguments.program);
    if words.is_empty() {
        let problem = "the image has no command of its own; name a program, after --";
        return Err(Error::Config(problem.into()));
    }
    arguments.program = words;
    arguments.image = Some(image);
    Ok(())
}

/// Returns the exit code.
pub fn run(action: &ImageAction) -> Result<u8> {
    let cache = cache()?;
    let text = match action {
        ImageAction::Pull { reference } => {
            let image = with_progress_bar(reference, |progress| cache.pull(reference, progress))?;
            format!("{}\n", image.id)
        }
        ImageAction::List => table(&cache.list().map_err(explain)?),
        ImageAction::Prune { unused_for } => {
            let removed = cache.prune(unused_for.unwrap_or_default());
            let removed = removed.map_err(explain)?;
            let size = HumanBytes(removed.iter().map(|entry| entry.size).sum());
            format!("removed {} images, which took {size}\n", removed.len())
        }
    };
    let printed = Blocking::new(io::stdout()).write_all(text.as_bytes());
    printed.map_err(|cause| Error::Config(format!("cannot write to standard output: {cause}")))?;
    Ok(0)
}

fn cache() -> Result<Cache> {
    let problem = "there is no directory for the cache of images; set HOME or XDG_CACHE_HOME";
    let directory = cache_directory().ok_or_else(|| Error::Config(problem.into()))?;
    Ok(Cache::new(directory.join("images")))
}

/// The bar shows only on a terminal, and only if there are layers to read.
fn with_progress_bar(
    reference: &OsStr,
    get: impl FnOnce(&mut dyn FnMut(Progress)) -> Result<Image, image::Error>,
) -> Result<Image> {
    let mut bar = None;
    let result = get(&mut |progress| {
        let bar = bar.get_or_insert_with(|| progress_bar(reference, progress.total));
        bar.set_position(progress.done);
    });
    bar.iter().for_each(ProgressBar::finish_and_clear);
    result.map_err(explain)
}

fn progress_bar(reference: &OsStr, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("tallyvm: {msg} {wide_bar} {bytes} of {total_bytes}");
    ProgressBar::new(total)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(format!("reading {}", reference.display()))
}

fn table(entries: &[Entry]) -> String {
    let row = |id: &str, size: &str, age: &str, names: &str| {
        format!("{id:SHORT_ID$.SHORT_ID$}  {size:>10}  {age:14}  {names}\n")
    };
    let mut text = row("ID", "SIZE", "LAST USED", "NAMES");
    for entry in entries {
        let digits = entry.id.rsplit(':').next().unwrap_or_default();
        let age = entry.last_used.elapsed().unwrap_or(Duration::ZERO);
        let age = format!("{} ago", indicatif::HumanDuration(age));
        let size = HumanBytes(entry.size).to_string();
        text += &row(digits, &size, &age, &entry.names.join(", "));
    }
    text
}

fn explain(error: image::Error) -> Error {
    Error::Config(describe(&error))
}
