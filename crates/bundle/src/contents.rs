//! What the caller wants in a guest, and how that becomes an archive.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use tallyvm_protocol::{Frames, Kind};

use crate::archive::Archive;
use crate::bundle::Bundle;
use crate::error::{Context, Error, Result};
use crate::network::{self, Ipv4};
use crate::root_disk::{self, RootDisk};
use crate::setup;

/// The programs, files and settings that a guest should start with.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// The programs that the guest can run. Each is a path, a name on `PATH`, or the name of one of
    /// the [`files`](Self::files).
    pub programs: Vec<OsString>,
    /// The files to copy into the guest's working directory.
    pub files: Vec<PathBuf>,
    /// The files of the kernel modules that the guest loads first, in this order.
    pub modules: Vec<PathBuf>,
    /// The disk that is the guest's root. Without one, the initramfs is the root.
    pub root_disk: Option<RootDisk>,
    /// The settings of `eth0`, `eth1` and so on. An interface with `None` gets no address.
    pub interfaces: Vec<Option<Ipv4>>,
    /// The size in bytes of the largest file that the host will take back from the guest.
    pub max_file_size: u64,
}

impl Contents {
    /// Finds every file that the guest needs, and returns the archive that will hold them.
    ///
    /// The search uses this process's working directory, `PATH` and `LD_LIBRARY_PATH`.
    pub fn pack(&self) -> Result<Archive> {
        let working_directory = env::current_dir().context("find the working directory")?;
        let mut bundle = Bundle::new(&working_directory);
        let mut frames = Frames::default();
        for path in &self.modules {
            frames.add(Kind::Module, [bundle.tree.add_module(path)?]);
        }
        for path in &self.files {
            bundle.add_to_working_directory(path)?;
        }
        match self.root_disk {
            Some(disk) => root_disk::prepare(&mut frames, &mut bundle, &self.programs, disk)?,
            None => prepare_without_disk(&mut frames, &mut bundle, &self.programs)?,
        }
        network::add_interfaces(&mut frames, &self.interfaces);
        frames.add(Kind::MaxFileSize, [self.max_file_size.to_string()]);
        // A command may start perf through a script.
        if self.files.iter().any(|path| is_named_like_perf(path)) {
            frames.add::<&OsStr>(Kind::UseSockets, []);
        }
        let mut archive = bundle.tree.archive;
        archive.setup = frames
            .finish()
            .map_err(|problem| Error::Invalid(problem.into()))?;
        Ok(archive)
    }
}

fn prepare_without_disk(
    frames: &mut Frames,
    bundle: &mut Bundle,
    programs: &[OsString],
) -> Result<()> {
    for name in programs {
        let path = bundle.add_program(name)?;
        frames.add(Kind::Program, [name.as_os_str(), path.as_os_str()]);
    }
    setup::add_paths(frames, &bundle.tree, Path::to_owned);
    setup::add_environment(frames, bundle.environment());
    Ok(())
}

/// Says whether the file's name is `perf`, or a variant such as `perf_6.1` or `perf-static`.
///
/// When its standard input or output is a pipe, perf reads or writes the profile there and ignores
/// `perf.data`. The guest therefore gives it sockets.
pub fn is_named_like_perf(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split(['.', '_', '-']).next() == Some("perf")
}
