//! Takes a snapshot.

use std::path::Path;

use super::machine::Vm;
use super::snapshotter::Kind;
use crate::arch::x86::ChipState;
use crate::error::{Context, Error, Result};
use crate::memory;
use crate::snapshot::{self, Contents, Files, Lineage, Pages, State};
use crate::sys::lock;

/// Snapshots. A machine that is running pauses for one, and then runs on.
impl Vm {
    /// Saves the machine: its state, PMU included, in one small file, and its memory in another.
    /// Each appears whole or not at all, and only its owner can read it. A file that is a hard link
    /// or a bind mount is written in place, and cannot be restored if that is interrupted.
    ///
    /// Commands that are under way go on here, but are killed in a clone, whose vsock connections
    /// are all reset. What was [launched](Self::launch) goes on in both.
    pub fn snapshot(&self, state: impl AsRef<Path>, memory: impl AsRef<Path>) -> Result<()> {
        self.take_snapshot(Kind::Full, state.as_ref(), memory.as_ref())
    }

    /// As [`snapshot`](Self::snapshot), with only the pages that have changed since the machine's
    /// last one, or since its start. It must [track them](crate::ConfigBuilder::track_dirty_pages).
    ///
    /// If `memory` is that last snapshot's file, the pages are merged into it. If it is the memory
    /// of an earlier snapshot, the call is refused. Otherwise the pages make a sparse file, for
    /// [`Snapshot::merge`](crate::Snapshot::merge).
    pub fn snapshot_diff(&self, state: impl AsRef<Path>, memory: impl AsRef<Path>) -> Result<()> {
        if !self.machine().tracks_dirty_pages {
            return Err(Error::Config(
                "this VM does not know which pages have changed; start it with \
                 track_dirty_pages, or take a full snapshot"
                    .into(),
            ));
        }
        self.take_snapshot(Kind::Diff, state.as_ref(), memory.as_ref())
    }

    fn take_snapshot(&self, kind: Kind, state_path: &Path, memory_path: &Path) -> Result<()> {
        if let Some(share) = self.machine().shares.first() {
            return Err(Error::Config(format!(
                "a VM that shares {} cannot be saved, because the file server's open files cannot; \
                 copy the files in, or use an image or a disk",
                share.directory.display()
            )));
        }
        let saving = self.begin_saving()?;
        let mut snapshotter = lock(&self.snapshotter);
        let machine = self.machine();
        let follows = snapshotter.followed_by(kind)?;
        let inputs = snapshotter.input_paths(&machine);
        let files = Files::open(state_path, memory_path, &inputs, follows.as_ref())?;
        let lineage = follows.as_ref().map_or_else(Lineage::new, Lineage::next)?;

        // Read first: an interrupt that moves on meanwhile is then saved twice, and not lost.
        let chips = ChipState::save(&self.fd)?;
        let vcpus = snapshotter.request_vcpu_states(&saving);
        self.check_not_ended()?;
        let state = State {
            machine,
            stamps: lineage.stamps(),
            processor: snapshotter.processor(),
            vcpus: vcpus?,
            chips,
            devices: self.devices.save()?,
            metered: self.metered()?,
        };
        memory::gather_dirty_pages(&self.fd, &self.memory)?;
        let contents = Contents {
            state: snapshot::encode(&state).file_context(snapshot::WRITE, state_path)?,
            // SAFETY: the machine stays at rest while `saving` lives.
            pages: unsafe { Pages::of(&self.memory, follows.is_some()) },
            lineage,
        };
        snapshotter.write(files, &contents)?;

        memory::forget_dirty_pages(&self.memory);
        self.devices.mark_held_buffers_dirty();
        let size = contents.pages.size();
        log::debug!("saved the machine as {state_path:?}, and {size} bytes in {memory_path:?}");
        Ok(())
    }
}
