//! Lays a diff over the memory that it follows.

use std::fs::File;
use std::path::Path;

use super::lineage::Lineage;
use super::memory_file::{self, READ, WRITE};
use super::target::SnapshotFile;
use crate::arch::x86::layout::SNAPSHOT_MARKS;
use crate::error::{Context, Error, Result};
use crate::output::FileId;
use crate::sys::Extents;
use tallyvm_bundle::Input;

struct Layer<'a> {
    path: &'a Path,
    file: File,
    id: FileId,
    size: u64,
    contents: Extents,
    lineage: Option<Lineage>,
}

impl<'a> Layer<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let input = Input::check(path, READ)?;
        let file = input.open()?;
        Ok(Self {
            path,
            id: FileId::of(&input.explain(file.metadata())?),
            size: input.size,
            contents: input.explain(memory_file::contents(&file))?,
            lineage: Lineage::of(&file),
            file,
        })
    }
}

pub fn merge(base: &Path, diff: &Path, merged: &Path) -> Result<()> {
    let base = Layer::open(base)?;
    let diff = Layer::open(diff)?;
    if let Some(problem) = problem(&base, &diff) {
        return Err(Error::Config(format!(
            "cannot merge {} over {}: {problem}",
            diff.path.display(),
            base.path.display()
        )));
    }

    let (output, _) = SnapshotFile::open_memory(merged)?;
    let in_place = output.is_in_place().then(|| output.id()).transpose()?;
    let is_there = |layer: &Layer<'_>| in_place.as_ref() == Some(&layer.id);
    let fill = |file: &File| {
        if !is_there(&base) {
            memory_file::copy(&base.contents.without(&diff.contents), &base.file, file)?;
        }
        if !is_there(&diff) {
            memory_file::copy(&diff.contents, &diff.file, file)?;
        }
        Ok(())
    };
    let keeps_contents = is_there(&base) || is_there(&diff);
    output.write_memory(base.size, keeps_contents, diff.lineage.as_ref(), fill)?;
    match output.publish()? {
        Some(published) => published.sync().file_context(WRITE, merged),
        None => Ok(()),
    }
}

fn problem(base: &Layer<'_>, diff: &Layer<'_>) -> Option<&'static str> {
    if base.size != diff.size {
        return Some("they differ in size; give the memory files of one machine");
    }
    let Some(lineage) = &diff.lineage else {
        return (diff.size >= SNAPSHOT_MARKS.end)
            .then_some("it is not a diff, or its writing was interrupted; take a new snapshot");
    };
    if base.contents.size() == 0 || base.id == diff.id {
        return None;
    }
    // Its holes stand for zeros, and not for the base's pages.
    if lineage.has_base_in(&diff.file) {
        return Some("it is a whole memory, and no diff; use it as it is");
    }
    let has_lost_holes = diff.contents.contains(SNAPSHOT_MARKS.start);
    if has_lost_holes || diff.contents.size() < lineage.data_size {
        return Some(
            "its holes are no longer where they were written; merge it before it is copied, on a \
             file system that keeps holes of 4 KiB and leaves zeros alone",
        );
    }
    match &base.lineage {
        Some(earlier) if lineage.follows(earlier, &diff.file) => None,
        _ => Some("it does not follow that memory; merge each diff in its turn"),
    }
}
