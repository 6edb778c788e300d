//! Takes a snapshot.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use super::Snapshot;
use super::format::{self, State};
use super::lineage::Lineage;
use super::memory_file::{Pages, WRITE};
use super::writer::{Contents, Files};
use crate::Vm;
use crate::devices::virtio::VsockDevice;
use crate::error::{Context, Error, Result};
use crate::lifecycle::{Saving, lock};
use crate::x86::{self, ChipState, Processor, VcpuState};

/// What a machine keeps for its snapshots.
pub struct Camera {
    processor: Arc<Processor>,
    pub vcpus: Vec<mpsc::Receiver<Result<VcpuState>>>,
    /// The files that it has booted from, which no snapshot may overwrite.
    boot_files: Vec<PathBuf>,
    last: Last,
}

/// The snapshot that a diff would follow.
enum Last {
    /// A first diff follows a memory of zeros, and so is a full snapshot.
    None,
    Taken(Lineage),
    /// A later one has failed while it was overwriting it.
    Lost,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Full,
    Diff,
}

impl Camera {
    pub fn new(
        processor: Arc<Processor>,
        origin: Option<&Snapshot>,
        boot_files: Vec<PathBuf>,
    ) -> Self {
        Self {
            processor,
            vcpus: Vec::new(),
            boot_files,
            last: origin.map_or(Last::None, |it| Last::Taken(it.lineage.clone())),
        }
    }

    fn followed_by(&self, kind: Kind) -> Result<Option<Lineage>> {
        match (kind, &self.last) {
            (Kind::Full, _) | (Kind::Diff, Last::None) => Ok(None),
            (Kind::Diff, Last::Taken(last)) => Ok(Some(last.clone())),
            (Kind::Diff, Last::Lost) => Err(Error::Config(
                "the snapshot that a diff would follow was overwritten by one that failed; take \
                 a full snapshot"
                    .into(),
            )),
        }
    }
}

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
    /// [`Snapshot::merge`].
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
        let saving = self.begin_saving()?;
        let mut camera = lock(&self.camera);
        let follows = camera.followed_by(kind)?;
        let drives = self.machine().drives;
        let mut inputs = Vec::from_iter(camera.boot_files.iter().map(PathBuf::as_path));
        inputs.extend(drives.iter().map(|drive| drive.path.as_path()));
        let files = Files::open(state_path, memory_path, &inputs, follows.as_ref())?;

        let lineage = follows.as_ref().map_or_else(Lineage::new, Lineage::next)?;
        let state = self.gather_state(&saving, &camera, &lineage)?;
        self.devices.flush_drives()?;
        x86::memory::gather_dirty_pages(&self.vm, &self.memory)?;
        let contents = Contents {
            state: format::encode(&state).file_context(WRITE, state_path)?,
            // SAFETY: the machine stays at rest while `saving` lives.
            pages: unsafe { Pages::of(&self.memory, follows.is_some()) },
            lineage,
        };
        files.prepare(&contents)?;
        if matches!(&camera.last, Last::Taken(last) if files.replaces_part_of(last)) {
            camera.last = Last::Lost;
        }
        files.finish(&contents)?;

        camera.last = Last::Taken(contents.lineage);
        x86::memory::forget_dirty_pages(&self.memory);
        for device in &self.bus.virtio {
            device.mark_held_buffers_dirty();
        }
        Ok(())
    }

    fn gather_state(
        &self,
        saving: &Saving<'_>,
        camera: &Camera,
        lineage: &Lineage,
    ) -> Result<State> {
        // Read first: an interrupt that moves on meanwhile is then saved twice, and not lost.
        let chips = ChipState::save(&self.vm)?;
        saving.request_vcpu_states();
        let answers = Vec::from_iter(camera.vcpus.iter().map(mpsc::Receiver::recv));
        self.check_not_ended()?;
        Ok(State {
            machine: self.machine(),
            stamps: lineage.stamps(),
            processor: Processor::clone(&camera.processor),
            vcpus: answers.into_iter().flatten().collect::<Result<_>>()?,
            chips,
            legacy: self.bus.legacy.save(),
            virtio: self.bus.virtio.iter().map(|device| device.save()).collect(),
            vsock: (self.small_devices.vsock.as_ref()).map(|it| it.inspect(VsockDevice::save)),
        })
    }
}
