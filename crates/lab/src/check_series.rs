//! `cargo lab check-series`: what a kernel maintainer checks before reading a series.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::NamedTempFile;

use crate::progress::{progress, step};
use crate::series::Patch;
use crate::tool::Tool;
use crate::{Lab, Variant};

/// Signing off is for whoever submits the series, and so is the say in MAINTAINERS.
/// checkpatch would have `linux/nmi.h` stand for `asm/nmi.h`, which only some configurations allow.
const CHECKPATCH_OPTIONS: [&str; 3] = [
    "--strict",
    "--no-signoff",
    "--ignore=FILE_PATH_CHANGES,ARCH_INCLUDE_LINUX",
];

impl Lab {
    /// Checks that each patch of `kernel-patches/` satisfies `checkpatch.pl --strict`, and from
    /// the one numbered `build_from` on, that what it touches then compiles.
    pub fn check_series(&self, build_from: Option<usize>) -> Result<()> {
        // Only the debug configuration has every file that the series touches.
        let series = Variant::Patched.series()?;
        let config = Variant::Debug.config()?;
        let source = self.linux_source(Variant::Stock)?;
        let source_key = self.linux_archive()?.key;
        for (index, patch) in series.patches().iter().enumerate() {
            let name = patch.path.file_name().unwrap_or_default().display();
            let key = source_key
                .clone()
                .with(&patch.content)
                .with_all(CHECKPATCH_OPTIONS);
            self.cache.entry("checked", &key, |_| {
                step(&format!("checking the style of {name}"), || {
                    checkpatch(patch, &source)
                })
            })?;
            if build_from.is_some_and(|first| index + 1 >= first) {
                let so_far = series.first(index + 1);
                let key = so_far.add_to(source_key.clone()).with(&config);
                self.cache.entry("checked", &key, |_| {
                    let tree = self.build_tree(Variant::Debug)?;
                    step(&format!("building up to {name}"), || {
                        tree.prepare(&so_far, &config)?;
                        tree.make(targets(patch))
                    })
                })?;
            }
            progress(format_args!("{name} is fine"));
        }
        Ok(())
    }
}

fn checkpatch(patch: &Patch, source: &Path) -> Result<()> {
    let file = NamedTempFile::new()?;
    fs::write(&file, &patch.content)?;
    let mut checkpatch = Command::new("scripts/checkpatch.pl");
    checkpatch
        .args(CHECKPATCH_OPTIONS)
        .arg(file.path())
        .current_dir(source)
        .run()?;
    Ok(())
}

/// The make targets that compile what `patch` touches. KVM is always among them: it uses the headers
/// that a patch may change alone, and `virt/kvm` is built as part of it.
fn targets(patch: &Patch) -> Vec<String> {
    let files = patch.files();
    let elsewhere = ["tools/", "virt/kvm/", "arch/x86/kvm/"];
    files
        .iter()
        .filter(|file| !elsewhere.iter().any(|prefix| file.starts_with(prefix)))
        .filter_map(|file| file.strip_suffix(".c").or(file.strip_suffix(".S")))
        .map(|stem| format!("{stem}.o"))
        .chain(["arch/x86/kvm/".to_owned()])
        .collect()
}
