//! Puts the caller's files and directories in the guest's working directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::archive::Archive;
use crate::error::{Context, Error, Result};
use crate::input::Input;
use crate::tree::canonical_file;

/// More would not fit in most guests' memory, and would be slow to find.
const MAX_ENTRIES: usize = 100_000;
const COPY_IN: &str = "copy in";

/// A regular file that has been added.
pub struct Added {
    pub file: Input,
    /// Its path in the guest.
    pub stored: PathBuf,
    /// The path that named it, unless it was found in a directory.
    pub given: Option<PathBuf>,
}

/// Whether the files stay where the archive puts them.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    Final,
    /// They are moved among an image's files. Only what is inside the directory moves, and no link
    /// of ours may take the place of one of the image's directories.
    Staged,
}

/// Adds each of `paths` to `directory` under its last component. A relative path is also kept as it
/// was given, and then does without the short name if another path ends in the same.
pub fn add(
    archive: &mut Archive,
    directory: &Path,
    paths: &[PathBuf],
    placement: Placement,
) -> Result<Vec<Added>> {
    let mut namesakes = BTreeMap::<_, Vec<_>>::new();
    for path in paths {
        namesakes.entry(path.file_name()).or_default().push(path);
    }
    let is_staged = placement == Placement::Staged;
    let mut added = Vec::new();
    for path in paths {
        let first = path.iter().find(|&name| name != ".");
        // A file's short name comes before a directory of that name.
        let mut in_the_way = namesakes.get(&first).into_iter().flatten();
        let can_be_kept = path.is_relative()
            && !(is_staged && path.iter().any(|name| name == ".."))
            && !in_the_way.any(|other| other.is_file());
        let short = directory.join(path.file_name().unwrap_or_default());
        let wants_short = path.file_name().is_some()
            && namesakes[&path.file_name()].iter().all(|it| *it == path)
            && !(is_staged && path.is_dir());
        let places = match can_be_kept.then(|| keep(archive, directory, path)) {
            None => vec![short],
            Some(kept) if wants_short && kept != short => vec![short, kept],
            Some(kept) => vec![kept],
        };
        if path.is_dir() {
            add_directory(archive, path, &places, &mut added)?;
            continue;
        }
        let file = canonical_file(path)?;
        for place in &places {
            archive.add(place, &file)?;
        }
        added.push(Added {
            file,
            stored: places[0].clone(),
            given: Some(path.clone()),
        });
    }
    Ok(added)
}

/// Returns where `relative` leads from `directory`, and adds the directories that it goes through.
fn keep(archive: &mut Archive, directory: &Path, relative: &Path) -> PathBuf {
    let mut place = directory.to_owned();
    for component in relative.components() {
        archive.directories.insert(place.clone());
        match component {
            Component::ParentDir => _ = place.pop(),
            Component::Normal(name) => place.push(name),
            _ => {}
        }
    }
    place
}

/// The tree goes to the last of `places`, and the others are links to that.
fn add_directory(
    archive: &mut Archive,
    path: &Path,
    places: &[PathBuf],
    added: &mut Vec<Added>,
) -> Result<()> {
    let Some((place, aliases)) = places.split_last() else {
        return Ok(());
    };
    for alias in aliases {
        archive.symlinks.insert(alias.clone(), path.into());
    }
    let root = fs::canonicalize(path).file_context(COPY_IN, path)?;
    let mut pending = vec![(root, place.clone())];
    while let Some((source, target)) = pending.pop() {
        for entry in fs::read_dir(&source).file_context(COPY_IN, &source)? {
            let entry = entry.file_context(COPY_IN, &source)?;
            let from = entry.path();
            let stored = target.join(entry.file_name());
            let kind = entry.file_type().file_context(COPY_IN, &from)?;
            if kind.is_dir() {
                archive.directories.insert(stored.clone());
                pending.push((from, stored));
            } else if kind.is_symlink() {
                let link = fs::read_link(&from).file_context(COPY_IN, &from)?;
                archive.symlinks.insert(stored, link);
            } else if kind.is_file() {
                let file = Input::check(from, COPY_IN)?;
                archive.add(&stored, &file)?;
                added.push(Added {
                    file,
                    stored,
                    given: None,
                });
            }
            if archive.entries() > MAX_ENTRIES {
                return Err(Error::Invalid(format!(
                    "cannot copy in {}: at most {MAX_ENTRIES} files can be; share it instead",
                    path.display()
                )));
            }
        }
        archive.directories.insert(target);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tests run in the crate's directory.
    fn places(paths: &[&str]) -> Result<Vec<String>> {
        let mut archive = Archive::default();
        let paths = Vec::from_iter(paths.iter().map(PathBuf::from));
        add(&mut archive, Path::new("/a/b"), &paths, Placement::Final)?;
        let all = archive.unpack().into_keys();
        let own = all.filter(|path| path.starts_with("/a") && path.extension().is_some());
        Ok(own.map(|path| path.display().to_string()).collect())
    }

    #[test]
    fn a_relative_path_is_kept_beside_the_short_name() {
        assert_eq!(
            places(&["./src/lib.rs"]).unwrap(),
            ["/a/b/lib.rs", "/a/b/src/lib.rs"]
        );
        assert_eq!(
            places(&["src/lib.rs", "../perf/src/lib.rs"]).unwrap(),
            ["/a/b/src/lib.rs", "/a/perf/src/lib.rs"]
        );
        assert_eq!(
            places(&["src/bundle"]).unwrap(),
            ["/a/b/src/bundle/tests.rs"]
        );
    }

    #[test]
    fn a_short_name_wins_over_a_directory_of_that_name() {
        let elsewhere = tempfile::tempdir().unwrap();
        let file = elsewhere.path().join("src");
        fs::write(&file, "").unwrap();
        let places = places(&[file.to_str().unwrap(), "src/lib.rs"]).unwrap();
        assert_eq!(places, ["/a/b/lib.rs"]);
    }

    #[test]
    fn two_absolute_paths_cannot_have_one_name() {
        let crates = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        let [first, second] = ["bundle", "perf"].map(|name| format!("{crates}/{name}/Cargo.toml"));
        let refusal = places(&[&first, &second]).unwrap_err().to_string();
        assert!(
            refusal.contains("would both be /a/b/Cargo.toml"),
            "{refusal}"
        );
    }
}
