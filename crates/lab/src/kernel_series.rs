//! The series in `kernel-patches/`, and what each needs under it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::checkout::checkout;
use crate::series::{COVER_LETTER, Series};

/// The series that every other needs.
pub const CORE: &str = "core";

/// One folder of `kernel-patches/`.
#[derive(Debug, Clone)]
pub struct KernelSeries {
    pub name: String,
    /// The series on the cover letter's `Needs:` line.
    pub needs: Vec<String>,
    directory: PathBuf,
}

impl KernelSeries {
    /// Every series, each after those that it needs.
    pub fn all() -> Result<Vec<Self>> {
        Self::all_in(&checkout().join("kernel-patches"))
    }

    /// Its own patches, without those that it needs.
    pub fn own_patches(&self) -> Result<Series> {
        Series::read([self.directory.clone()])
    }

    fn all_in(root: &Path) -> Result<Vec<Self>> {
        let mut waiting = Vec::new();
        for entry in fs::read_dir(root)? {
            let path = entry?.path();
            if path.is_dir() {
                waiting.push(Self::read(path)?);
            }
        }
        waiting.sort_by(|a, b| a.name.cmp(&b.name));

        let mut ordered: Vec<Self> = Vec::new();
        while let Some(first) = waiting.first() {
            let is_placed = |need: &String| ordered.iter().any(|series| series.name == *need);
            let ready = waiting
                .iter()
                .position(|series| series.needs.iter().all(is_placed))
                .with_context(|| {
                    format!(
                        "the series {} needs one that is missing or that needs it in turn; mend \
                         the `Needs:` lines of the cover letters",
                        first.name
                    )
                })?;
            ordered.push(waiting.remove(ready));
        }
        Ok(ordered)
    }

    fn read(directory: PathBuf) -> Result<Self> {
        let path = directory.join(COVER_LETTER);
        let letter = fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}; each series has one", path.display()))?;
        let needs = letter
            .lines()
            .filter_map(|line| line.strip_prefix("Needs:"))
            .flat_map(str::split_whitespace);
        let name = directory.file_name().unwrap_or_default();
        Ok(Self {
            name: name.to_string_lossy().into_owned(),
            needs: needs.map(str::to_owned).collect(),
            directory,
        })
    }
}

/// The named series and all that they need, in the order in which they apply.
pub fn with_needs(names: &[impl AsRef<str>]) -> Result<Vec<KernelSeries>> {
    select(KernelSeries::all()?, names)
}

/// The patches of [`with_needs`].
pub fn patches(names: &[impl AsRef<str>]) -> Result<Series> {
    Series::read(with_needs(names)?.into_iter().map(|it| it.directory))
}

/// The patches of every series.
pub fn all_patches() -> Result<Series> {
    Series::read(KernelSeries::all()?.into_iter().map(|it| it.directory))
}

fn select(mut all: Vec<KernelSeries>, names: &[impl AsRef<str>]) -> Result<Vec<KernelSeries>> {
    let known = Vec::from_iter(all.iter().map(|series| series.name.as_str()));
    let mut wanted = Vec::new();
    for name in names.iter().map(AsRef::as_ref) {
        ensure!(
            known.contains(&name),
            "there is no series named {name:?}; choose from {}",
            known.join(", ")
        );
        wanted.push(name.to_owned());
    }
    // Going backwards, each series comes before those that it needs.
    for series in all.iter().rev() {
        if wanted.contains(&series.name) {
            wanted.extend_from_slice(&series.needs);
        }
    }
    all.retain(|series| wanted.contains(&series.name));
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(letters: &[(&str, &str)]) -> Result<Vec<KernelSeries>> {
        let root = tempfile::tempdir().unwrap();
        for (name, letter) in letters {
            fs::create_dir(root.path().join(name)).unwrap();
            fs::write(root.path().join(name).join(COVER_LETTER), letter).unwrap();
        }
        KernelSeries::all_in(root.path())
    }

    fn names(series: Vec<KernelSeries>) -> Vec<String> {
        series.into_iter().map(|it| it.name).collect()
    }

    #[test]
    fn a_series_comes_with_and_after_all_that_it_needs() {
        let letters = [
            ("a", "Words.\r\n\r\nNeeds: c\r\n"),
            ("b", "Needs: d"),
            ("c", "Needs: d"),
            ("d", "Words."),
        ];
        let all = read(&letters).unwrap();
        assert_eq!(names(all.clone()), ["d", "b", "c", "a"]);
        assert_eq!(names(select(all.clone(), &["a"]).unwrap()), ["d", "c", "a"]);
        assert_eq!(
            select(all, &["e"]).unwrap_err().to_string(),
            "there is no series named \"e\"; choose from d, b, c, a"
        );
    }

    #[test]
    fn a_need_that_cannot_be_met_is_refused() {
        for need in ["Needs: a", "Needs: absent"] {
            let error = read(&[("a", "Needs: b"), ("b", need)]).unwrap_err();
            assert!(error.to_string().starts_with("the series a needs one"));
        }
    }

    #[test]
    fn the_series_for_the_pmu_need_the_core_and_the_others_nothing() {
        let standalone = ["emulator-filter", "spin-boost", "watch"];
        for series in KernelSeries::all().unwrap() {
            if standalone.contains(&series.name.as_str()) {
                assert!(series.needs.is_empty(), "{}", series.name);
            } else {
                assert_eq!(with_needs(&[&series.name]).unwrap()[0].name, CORE);
            }
        }
    }

    #[test]
    fn the_core_stays_small() {
        let mut net_lines = 0;
        for patch in patches(&[CORE]).unwrap().patches() {
            let mut git = std::process::Command::new("git");
            git.args(["apply", "--numstat"]).arg(&patch.path);
            // Inside a repository, git would leave out the files above the working directory.
            let listing = crate::tool::Tool::run(git.current_dir("/")).unwrap();
            for line in listing.lines() {
                let [added, removed, file] = Vec::from_iter(line.split('\t'))[..] else {
                    panic!("{line}");
                };
                if !file.starts_with("Documentation/") && !file.starts_with("tools/") {
                    net_lines += added.parse::<i32>().unwrap() - removed.parse::<i32>().unwrap();
                }
            }
        }
        println!("the core adds {net_lines} lines");
        assert!((1..=700).contains(&net_lines), "{net_lines}");
    }
}
