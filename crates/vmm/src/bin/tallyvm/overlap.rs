//! Refuses outputs that would overwrite each other or an input, before anything runs.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use tallyvm::{Error, Result};

/// Linux's own limit on the links in a path.
const MAX_LINKS: usize = 40;

/// A file that the command writes.
pub struct OutputPath<'a> {
    pub flag: &'static str,
    pub path: &'a Path,
    /// The inputs that it is meant to replace, if it names one.
    pub may_replace: Vec<&'a Path>,
}

impl<'a> OutputPath<'a> {
    pub fn new(flag: &'static str, path: &'a Path) -> Self {
        Self {
            flag,
            path,
            may_replace: Vec::new(),
        }
    }
}

/// What a path leads to, however it is spelt.
#[derive(PartialEq)]
enum Identity {
    File { device: u64, inode: u64 },
    New(PathBuf),
}

pub fn check(outputs: &[OutputPath<'_>], inputs: &[&Path]) -> Result<()> {
    for (index, output) in outputs.iter().enumerate() {
        if output.path.is_dir() {
            check_directory(output, inputs)?;
        }
        let Some(own) = identity(output.path) else {
            continue;
        };
        let is_same = |path: &Path| identity(path).as_ref() == Some(&own);
        let refuse = |victim: String| {
            Err(Error::Config(format!(
                "{} {} would overwrite {victim}; choose another path",
                output.flag,
                output.path.display()
            )))
        };
        // To name one output twice does no harm.
        let is_other = |it: &&OutputPath<'_>| (it.flag, it.path) != (output.flag, output.path);
        let mut earlier = outputs[..index].iter().filter(is_other);
        if let Some(other) = earlier.find(|it| is_same(it.path)) {
            return refuse(format!("{} {}", other.flag, other.path.display()));
        }
        if let Some(input) = inputs.iter().find(|it| is_same(it))
            && !output
                .may_replace
                .iter()
                .any(|it| is_same(it) || is_within(input, it))
        {
            return refuse(format!("the input {}", input.display()));
        }
    }
    Ok(())
}

fn check_directory(output: &OutputPath<'_>, inputs: &[&Path]) -> Result<()> {
    let canonical = |path: &&Path| fs::canonicalize(path).ok();
    let directory = canonical(&output.path).unwrap_or_default();
    let replaceable = Vec::from_iter(output.may_replace.iter().filter_map(canonical));
    // Most inputs are canonical already, and there may be many.
    let is_replaceable = |input: &Path| replaceable.iter().any(|it| input.starts_with(it));
    let others = inputs.iter().filter(|input| !is_replaceable(input));
    let mut others = others.filter_map(canonical);
    match others.find(|input| input.starts_with(&directory) && !is_replaceable(input)) {
        Some(input) => Err(Error::Config(format!(
            "{} {} could overwrite the input {}; choose a directory of its own",
            output.flag,
            output.path.display(),
            input.display()
        ))),
        None => Ok(()),
    }
}

/// A file from elsewhere is in the guest's working directory under its short name, and would come
/// back with that directory.
pub fn check_short_names(files: &[PathBuf], outputs: &[PathBuf]) -> Result<()> {
    let here = Path::new(".");
    let Some(output) = outputs.iter().find(|it| it.is_dir() && is_within(here, it)) else {
        return Ok(());
    };
    for file in files {
        let short = Path::new(file.file_name().unwrap_or_default());
        if short.exists() && fs::canonicalize(short).ok() != fs::canonicalize(file).ok() {
            return Err(Error::Config(format!(
                "--out {} would overwrite {} with a copy of {}; choose a directory of its own",
                output.display(),
                short.display(),
                file.display()
            )));
        }
    }
    Ok(())
}

fn is_within(path: &Path, directory: &Path) -> bool {
    match (fs::canonicalize(path), fs::canonicalize(directory)) {
        (Ok(path), Ok(directory)) => path.starts_with(directory),
        _ => false,
    }
}

/// `None` for what keeps nothing, such as `/dev/null`, and for what cannot be made.
fn identity(path: &Path) -> Option<Identity> {
    if let Ok(file) = fs::metadata(path) {
        let keeps_data = file.is_file() || file.file_type().is_block_device();
        return keeps_data.then(|| Identity::File {
            device: file.dev(),
            inode: file.ino(),
        });
    }
    let mut path = path::absolute(path).ok()?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            break;
        };
        path = path.parent()?.join(target);
    }
    let directory = fs::canonicalize(path.parent()?).ok()?;
    Some(Identity::New(directory.join(path.file_name()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_may_hold_only_the_inputs_that_it_is_meant_to_replace() {
        let source = Path::new("src");
        let input = Path::new("src/lib.rs");
        for path in [source, input] {
            let mut output = OutputPath::new("--out", path);
            let refusal = check(&[OutputPath::new("--out", path)], &[input]).unwrap_err();
            assert!(refusal.to_string().contains("overwrite the input"));
            output.may_replace.push(source);
            check(&[output], &[input]).unwrap();
        }
        let elsewhere = ["../perf/Cargo.toml".into()];
        check_short_names(&elsewhere, &[".".into()]).unwrap_err();
        check_short_names(&elsewhere, &["src".into()]).unwrap();
        check_short_names(&["Cargo.toml".into()], &[".".into()]).unwrap();
    }

    #[test]
    fn a_file_is_known_however_its_path_is_spelt() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::write(path("input"), "").unwrap();
        fs::hard_link(path("input"), path("hard")).unwrap();
        std::os::unix::fs::symlink("new", path("soft")).unwrap();
        for (first, second, words) in [
            ("new", "./new", "would overwrite --first"),
            ("new", "soft", "would overwrite --first"),
            ("new", "hard", "would overwrite the input"),
            ("new", "other", ""),
            ("/dev/null", "/dev/null", ""),
        ] {
            let first = path(first);
            let second = path(second);
            let outputs = [
                OutputPath::new("--first", &first),
                OutputPath::new("--second", &second),
            ];
            match check(&outputs, &[&path("input")]) {
                Ok(()) => assert_eq!(words, ""),
                Err(error) => assert!(!words.is_empty() && error.to_string().contains(words)),
            }
        }
    }
}
