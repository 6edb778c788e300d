//! Finds the files of kernel modules, in the index that `depmod` writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};

/// Returns the files of the `wanted` modules and of those that they depend on, in loading order.
///
/// `directory` is the kernel's directory under `/lib/modules`. Names are spelled with underscores,
/// as in `virtio_rng`. A module that is not in `modules.dep` is taken to be built in, and skipped.
pub fn resolve_modules(directory: &Path, wanted: &[&str]) -> Result<Vec<PathBuf>> {
    let index = ModuleIndex::read(directory)?;
    let files = index.load_order(wanted).into_iter();
    Ok(files.map(|file| directory.join(file)).collect())
}

/// A kernel's `modules.dep`.
#[derive(Debug)]
pub struct ModuleIndex(String);

impl ModuleIndex {
    /// Reads the index in a kernel's directory under `/lib/modules`.
    pub fn read(directory: &Path) -> Result<Self> {
        let path = directory.join("modules.dep");
        let text = fs::read_to_string(&path).file_context("read depmod's index", &path)?;
        Ok(Self(text))
    }

    /// As [`resolve_modules`], with each path as the index has it.
    pub fn load_order(&self, wanted: &[&str]) -> Vec<&str> {
        load_order(&self.0, wanted)
    }

    /// The text of an index of only the `wanted` modules, in which each file that is a key of
    /// `moved` has its new path.
    pub fn excerpt(&self, wanted: &[&str], moved: &BTreeMap<&str, PathBuf>) -> String {
        let place = |file: &str| match moved.get(file) {
            Some(path) => path.display().to_string(),
            None => file.to_owned(),
        };
        let mut text = String::new();
        for (file, dependencies) in self.0.lines().filter_map(|line| line.split_once(':')) {
            if wanted.contains(&module_name(file).as_str()) {
                let dependencies = Vec::from_iter(dependencies.split_whitespace().map(place));
                text += &format!("{}: {}\n", place(file), dependencies.join(" "));
            }
        }
        text
    }
}

/// Each line of `index` has a module's file, a colon, and the files of all its dependencies. Those
/// are loaded from right to left.
pub fn load_order<'a>(index: &'a str, wanted: &[&str]) -> Vec<&'a str> {
    let by_name: BTreeMap<_, _> = index
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(file, dependencies)| (module_name(file), (file, dependencies)))
        .collect();
    let mut seen = BTreeSet::new();
    wanted
        .iter()
        .filter_map(|name| by_name.get(*name))
        .flat_map(|&(file, dependencies)| dependencies.split_whitespace().rev().chain([file]))
        .filter(|file| seen.insert(*file))
        .collect()
}

fn module_name(file: &str) -> String {
    let file_name = file.rsplit('/').next().unwrap_or_default();
    let stem = file_name.split('.').next().unwrap_or_default();
    stem.replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_follow_what_they_need_and_load_once() {
        let index = "k/virtio-rng.ko.xz: k/ring.ko.xz k/core.ko.xz\n\
            k/ring.ko.xz: k/core.ko.xz\nk/virtio_mmio.ko: k/ring.ko.xz k/core.ko.xz\n";
        assert_eq!(
            load_order(index, &["virtio_mmio", "built_in", "virtio_rng"]),
            [
                "k/core.ko.xz",
                "k/ring.ko.xz",
                "k/virtio_mmio.ko",
                "k/virtio-rng.ko.xz"
            ]
        );
    }
}
