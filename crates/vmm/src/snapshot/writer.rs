//! Writes a snapshot's two files, so that no failure costs the snapshot that was there before.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::lineage::{self, Lineage};
use super::memory_file::{self, Pages, WRITE};
use super::target::SnapshotFile;
use crate::error::{Context, Error, Result};
use crate::memory::Image;
use crate::output::{self, FileId, Target};
use crate::sys::Extents;
use crate::sys::signals::Deferred;

pub struct Files<'a> {
    state: SnapshotFile<'a>,
    memory: SnapshotFile<'a>,
    /// The memory file at that path, if the diff is to be merged into it.
    base: Option<(File, Lineage)>,
}

/// What goes into them.
pub struct Contents<'a> {
    pub state: Vec<u8>,
    pub pages: Pages<'a>,
    pub lineage: Lineage,
}

impl<'a> Files<'a> {
    /// Refuses paths at which the snapshot would destroy what is needed. It changes nothing.
    /// `follows` is the snapshot before it, if it is a diff.
    pub fn open(
        state: &'a Path,
        memory: &'a Path,
        inputs: &[&Path],
        follows: Option<&Lineage>,
    ) -> Result<Self> {
        check_overlap(state, memory, inputs)?;
        let (memory, keeps_links) = SnapshotFile::open_memory(memory)?;
        let mut files = Self {
            state: SnapshotFile::open(state, keeps_links)?,
            memory,
            base: None,
        };
        if let Some(last) = follows {
            files.base = files.find_base(last)?;
        }
        Ok(files)
    }

    fn find_base(&self, last: &Lineage) -> Result<Option<(File, Lineage)>> {
        let is_needed = |(file, lineage): &(File, Lineage)| {
            lineage.is_same_chain(last) || lineage::has_full_stamp(file)
        };
        if self.state.earlier_memory().as_ref().is_some_and(is_needed) {
            return Err(Error::Config(format!(
                "the state would overwrite {}, which is a snapshot's memory; choose another path",
                self.state.path.display()
            )));
        }
        match self.memory.earlier_memory() {
            Some(earlier) if earlier.1.is_same_snapshot(last) => Ok(Some(earlier)),
            Some(earlier) if is_needed(&earlier) => Err(Error::Config(format!(
                "a diff would overwrite {}, which is the memory of another snapshot than this \
                 machine's last; choose another path, merge the later diffs into that file \
                 first, or remove it",
                self.memory.path.display()
            ))),
            _ => Ok(None),
        }
    }

    /// Whether [`finish`](Self::finish) replaces a file on which the snapshot `last` rests.
    pub fn replaces_part_of(&self, last: &Lineage) -> bool {
        let earlier = [&self.state, &self.memory].map(SnapshotFile::earlier_memory);
        let mut lineages = earlier.iter().flatten().map(|(_, lineage)| lineage);
        lineages.any(|it| it.is_same_chain(last) || it.is_same_snapshot(last))
    }

    /// Does all that can be done without changing what is at the paths.
    pub fn prepare(&self, contents: &Contents<'_>) -> Result<()> {
        if !self.state.is_in_place() {
            let file = self.state.writer.file();
            self.state.explain(file.write_all_at(&contents.state, 0))?;
            self.state.explain(file.sync_data())?;
        }
        if !self.memory.is_in_place() {
            self.write_memory(contents)?;
        } else if self.base.is_some() {
            let reserved = contents.pages.reserve(self.memory.writer.file());
            self.memory.explain(reserved)?;
        }
        Ok(())
    }

    pub fn finish(self, contents: &Contents<'_>) -> Result<()> {
        if self.memory.is_in_place() {
            self.write_memory(contents)?;
        }
        // From here until both are in place, the two files do not go together.
        let deferred = Deferred::new();
        if self.state.is_in_place() {
            let written = output::overwrite(self.state.writer.file(), &contents.state);
            self.state.explain(written)?;
        }
        let paths = [self.memory.path, self.state.path];
        let published = [self.memory.publish()?, self.state.publish()?];
        drop(deferred);
        for (published, path) in published.into_iter().zip(paths) {
            if let Some(published) = published {
                published.sync().file_context(WRITE, path)?;
            }
        }
        Ok(())
    }

    fn write_memory(&self, contents: &Contents<'_>) -> Result<()> {
        let Contents { pages, lineage, .. } = contents;
        let mut lineage = lineage.clone();
        lineage.data_size = pages.size();
        let is_on_tmpfs = Image::is_on_tmpfs(self.memory.writer.file());
        let mut extents = Extents::default();
        if lineage.is_full() && self.memory.explain(is_on_tmpfs)? {
            extents = pages.few_extents();
            lineage.extents = extents.iter().collect();
        }
        let fill = |file: &File| {
            if let Some((base, _)) = self.base.as_ref().filter(|_| !self.memory.is_in_place()) {
                memory_file::copy(&memory_file::contents(base)?, base, file)?;
            }
            pages.write(file)?;
            pages.fill_holes(&extents, file)?;
            lineage.mark(file)
        };
        let keeps_contents = self.base.is_some();
        self.memory
            .write_memory(pages.file_size, keeps_contents, Some(&lineage), fill)
    }
}

fn check_overlap(state: &Path, memory: &Path, inputs: &[&Path]) -> Result<()> {
    let id = |path| {
        Target::find(path)
            .and_then(|it| it.id())
            .file_context(WRITE, path)
    };
    let outputs = [(state, id(state)?), (memory, id(memory)?)];
    if outputs[0].1 == outputs[1].1 {
        return Err(Error::Config(
            "a snapshot's state and its memory are two files; give two paths".into(),
        ));
    }
    for input in inputs {
        let Ok(metadata) = fs::metadata(input) else {
            continue;
        };
        if let Some((path, _)) = outputs.iter().find(|(_, id)| *id == FileId::of(&metadata)) {
            return Err(Error::Config(format!(
                "{} would overwrite {}, which the machine is made from; choose another path",
                path.display(),
                input.display()
            )));
        }
    }
    Ok(())
}
