//! What a machine keeps from one snapshot to the next.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use crate::arch::x86::{Processor, VcpuState};
use crate::config::Machine;
use crate::error::{Error, Result};
use crate::runtime::Saving;
use crate::snapshot::{Contents, Files, Lineage};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Full,
    Diff,
}

pub struct Snapshotter {
    processor: Arc<Processor>,
    vcpu_states: Vec<mpsc::Receiver<Result<VcpuState>>>,
    /// The files that the machine has booted from.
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

impl Snapshotter {
    /// `origin` is the snapshot that the machine is a clone of.
    pub fn new(
        processor: Arc<Processor>,
        origin: Option<Lineage>,
        boot_files: Vec<PathBuf>,
    ) -> Self {
        Self {
            processor,
            vcpu_states: Vec::new(),
            boot_files,
            last: origin.map_or(Last::None, Last::Taken),
        }
    }

    /// Returns the channel by which the next vCPU is to send its state.
    pub fn add_vcpu(&mut self) -> mpsc::Sender<Result<VcpuState>> {
        let (sender, receiver) = mpsc::channel();
        self.vcpu_states.push(receiver);
        sender
    }

    pub fn processor(&self) -> Processor {
        Processor::clone(&self.processor)
    }

    /// The files that no snapshot may overwrite.
    pub fn input_paths<'a>(&'a self, machine: &'a Machine) -> Vec<&'a Path> {
        let drives = machine.drives.iter().map(|drive| &drive.path);
        self.boot_files
            .iter()
            .chain(drives)
            .map(PathBuf::as_path)
            .collect()
    }

    /// The snapshot that one of this kind would be laid over, if any.
    pub fn followed_by(&self, kind: Kind) -> Result<Option<Lineage>> {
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

    /// Some are missing if the machine has ended meanwhile.
    pub fn request_vcpu_states(&self, saving: &Saving<'_>) -> Result<Vec<VcpuState>> {
        saving.request_vcpu_states();
        // Every answer is taken before any is judged, or one would be left for the next snapshot.
        let answers = Vec::from_iter(self.vcpu_states.iter().flat_map(mpsc::Receiver::recv));
        answers.into_iter().collect()
    }

    pub fn write(&mut self, files: Files<'_>, contents: &Contents<'_>) -> Result<()> {
        files.prepare(contents)?;
        if matches!(&self.last, Last::Taken(last) if files.replaces_part_of(last)) {
            self.last = Last::Lost;
        }
        files.finish(contents)?;
        self.last = Last::Taken(contents.lineage.clone());
        Ok(())
    }
}
