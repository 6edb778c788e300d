//! Takes a snapshot.

use std::io::Write;
use std::path::{self, Path};
use std::sync::{Arc, mpsc};

use vm_memory::{Bytes, GuestAddress};

use super::format::{self, Stamps, State};
use super::memory_file::{self, MODE, WRITE};
use super::{Snapshot, write_id};
use crate::devices::virtio::VsockDevice;
use crate::error::{Context, Error, Result};
use crate::input::Input;
use crate::lifecycle::lock;
use crate::replacement::{Replacement, replacement_for};
use crate::x86::layout::SNAPSHOT_STAMPS;
use crate::x86::{ChipState, Processor, VcpuState};
use crate::{Vm, random};

/// What a machine keeps for its snapshots. While it is locked, the machine cannot be resumed.
pub struct Camera {
    processor: Arc<Processor>,
    pub vcpus: Vec<mpsc::Receiver<Result<VcpuState>>>,
    /// Those of the snapshot that a diff would follow.
    last: Option<Stamps>,
}

impl Camera {
    pub fn new(processor: Arc<Processor>, origin: Option<&Snapshot>) -> Self {
        Self {
            processor,
            vcpus: Vec::new(),
            last: origin.map(|snapshot| snapshot.state.stamps),
        }
    }
}

/// Snapshots. A machine that is running pauses for one, and then runs on.
impl Vm {
    /// Saves the machine: its state, PMU included, in one small file, and its memory in another.
    /// Each appears whole or not at all, and only its owner can read it.
    ///
    /// Commands that are under way go on here, but are killed in a clone, whose vsock connections
    /// are all reset. What was [launched](Self::launch) goes on in both.
    pub fn snapshot(&self, state: impl AsRef<Path>, memory: impl AsRef<Path>) -> Result<()> {
        self.take_snapshot([state.as_ref(), memory.as_ref()], false)
    }

    /// As [`snapshot`](Self::snapshot), with only the pages that have changed since the machine's
    /// last one, or since its start. It must [track them](crate::ConfigBuilder::track_dirty_pages).
    ///
    /// If `memory` is that last snapshot's file, the pages are merged into it. Otherwise they make
    /// a sparse file, for [`Snapshot::merge`].
    pub fn snapshot_diff(&self, state: impl AsRef<Path>, memory: impl AsRef<Path>) -> Result<()> {
        if !self.machine().tracks_dirty_pages {
            return Err(Error::Config(
                "this VM does not know which pages have changed; start it with \
                 track_dirty_pages, or take a full snapshot"
                    .into(),
            ));
        }
        self.take_snapshot([state.as_ref(), memory.as_ref()], true)
    }

    fn take_snapshot(&self, paths: [&Path; 2], is_diff: bool) -> Result<()> {
        if path::absolute(paths[0]).ok() == path::absolute(paths[1]).ok() {
            return Err(Error::Config(
                "a snapshot's state and its memory are two files; give two paths".into(),
            ));
        }
        let mut camera = lock(&self.camera);
        let was_paused = self.is_paused();
        self.pause()?;
        let written = self.write_snapshot(&mut camera, paths, is_diff);
        if !was_paused {
            self.threads.lifecycle.resume();
        }
        written
    }

    fn write_snapshot(&self, camera: &mut Camera, paths: [&Path; 2], is_diff: bool) -> Result<()> {
        let [state_path, memory_path] = paths;
        let create = |path| replacement_for(path, MODE).file_context(WRITE, path);
        let (mut state_file, memory_file) = (create(state_path)?, create(memory_path)?);
        // A first diff follows a memory of zeros, and so is a full snapshot.
        let (follows, stamp) = (camera.last.filter(|_| is_diff), random::bytes()?);
        let stamps = [follows.map_or(stamp, |[full, _]| full), stamp];
        let state = self.gather_state(camera, stamps)?;
        self.devices.flush_drives()?;
        memory_file::gather_dirty_pages(&self.vm, &self.memory)?;

        for (address, stamp) in SNAPSHOT_STAMPS.into_iter().zip(stamps) {
            // A diff is known by its lack of the first one's page.
            if self.memory.read_obj(GuestAddress(address)).ok() != Some(stamp) {
                write_id(&self.memory, address, &stamp)?;
            }
        }

        let earlier = Input::check(memory_path, WRITE)
            .and_then(|file| file.open())
            .ok();
        let earlier =
            earlier.filter(|file| follows.is_some_and(|it| memory_file::has_stamp(file, 1, &it)));
        let write_memory = || {
            (earlier.iter())
                .try_for_each(|file| memory_file::overlay(file, memory_file.as_file()))?;
            // SAFETY: the machine is paused, and stays so while `camera` is locked.
            unsafe { memory_file::write(&self.memory, follows.is_some(), memory_file.as_file()) }
        };
        write_memory().file_context(WRITE, memory_path)?;
        (format::encode(&state).and_then(|bytes| state_file.write_all(&bytes)))
            .file_context(WRITE, state_path)?;
        (memory_file.replace_durably(memory_path)).file_context(WRITE, memory_path)?;

        camera.last = Some(stamps);
        memory_file::forget_dirty_pages(&self.memory);
        (self.bus.virtio.iter()).for_each(|device| device.mark_held_buffers_dirty());
        (state_file.replace_durably(state_path)).file_context(WRITE, state_path)
    }

    fn gather_state(&self, camera: &Camera, stamps: Stamps) -> Result<State> {
        // Read first: an interrupt that moves on meanwhile is then saved twice, and not lost.
        let chips = ChipState::save(&self.vm)?;
        self.threads.lifecycle.send_errand();
        let answers = Vec::from_iter(camera.vcpus.iter().map(mpsc::Receiver::recv));
        self.check_not_ended()?;
        Ok(State {
            machine: self.machine(),
            stamps,
            processor: Processor::clone(&camera.processor),
            vcpus: answers.into_iter().flatten().collect::<Result<_>>()?,
            chips,
            legacy: self.bus.legacy.save(),
            virtio: self.bus.virtio.iter().map(|device| device.save()).collect(),
            vsock: (self.small_devices.vsock.as_ref()).map(|it| it.inspect(VsockDevice::save)),
        })
    }
}
