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
            && !output.may_replace.iter().any(|it| is_same(it))
        {
            return refuse(format!("the input {}", input.display()));
        }
    }
    Ok(())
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
