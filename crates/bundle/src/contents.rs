//! What the caller wants in a guest, and how that becomes an archive.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use tallyvm_protocol::{Frames, Kind};

use crate::archive::Archive;
use crate::bundle::Bundle;
use crate::error::{Context, Error, Result};
use crate::network::{self, Ipv4};
use crate::overlay::Overlay;
use crate::root_disk::{self, RootDisk};
use crate::setup;

/// The programs, files and settings that a guest should start with.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// The programs that the guest can run. Each is a path, a name on `PATH`, or the name of one of
    /// the [`files`](Self::files).
    pub programs: Vec<OsString>,
    /// The files and directories to copy into the guest's working directory.
    pub files: Vec<PathBuf>,
    /// The files of the kernel modules that the guest loads first, in this order.
    pub modules: Vec<PathBuf>,
    /// The guest's root file system.
    pub root: Root,
    /// The shared directories to mount, in this order.
    pub mounts: Vec<Mount>,
    /// The guest's working directory, if it is not to be the default. It may be relative to that.
    pub working_directory: Option<PathBuf>,
    /// The settings of `eth0`, `eth1` and so on. An interface with `None` gets no address.
    pub interfaces: Vec<Option<Ipv4>>,
    /// The size in bytes of the largest file that the host will take back from the guest.
    pub max_file_size: u64,
}

/// What a guest's root file system is.
#[derive(Clone, Debug, Default)]
pub enum Root {
    /// The initramfs itself.
    #[default]
    Initramfs,
    /// A disk or a shared directory, which keeps the guest's changes.
    Disk(RootDisk),
    /// An image or the host's root, which does not.
    Overlay(Overlay),
}

/// Where a guest mounts a shared directory.
#[derive(Clone, Debug)]
pub struct Mount {
    /// The tag of its virtio-fs device.
    pub tag: String,
    /// Its absolute path in the guest.
    pub path: PathBuf,
    /// Whether it is mounted read-only.
    pub is_read_only: bool,
}

impl Contents {
    /// Finds every file that the guest needs, and returns the archive that will hold them.
    ///
    /// The search uses this process's working directory, `PATH` and `LD_LIBRARY_PATH`.
    pub fn pack(&self) -> Result<Archive> {
        let default_directory = match &self.root {
            Root::Overlay(overlay) => overlay.working_directory.clone(),
            _ => env::current_dir().context("find the working directory")?,
        };
        let chosen = self.working_directory.as_ref();
        let chosen = chosen.map(|it| default_directory.join(it));
        self.check_files_stay_in_view(chosen.as_ref().unwrap_or(&default_directory))?;
        let mut bundle = Bundle::new(&default_directory);
        let mut frames = Frames::default();
        for path in &self.modules {
            frames.add(Kind::Module, [bundle.tree.add_module(path)?]);
        }
        match &self.root {
            Root::Initramfs => {
                if let Some(directory) = chosen {
                    bundle.tree.working_directory = directory;
                }
                bundle.add_to_working_directory(&self.files)?;
                prepare_without_disk(&mut frames, &mut bundle, &self.programs)?;
            }
            Root::Disk(_) if chosen.is_some() && !self.files.is_empty() => {
                let problem = "files cannot be copied to a working directory on the root disk; \
                               leave out the files, or the directory";
                return Err(Error::Invalid(problem.into()));
            }
            Root::Disk(disk) => {
                bundle.add_to_working_directory(&self.files)?;
                root_disk::prepare(&mut frames, &mut bundle, &self.programs, disk)?;
                if let Some(directory) = chosen {
                    frames.add(Kind::Directory, [directory]);
                }
            }
            Root::Overlay(overlay) => {
                let directory = chosen.unwrap_or(default_directory);
                let archive = &mut bundle.tree.archive;
                overlay.prepare(&mut frames, archive, &self.files, &directory)?;
            }
        }
        // They come after all that makes files, so that nothing is made in the host's directories.
        for mount in &self.mounts {
            let access = if mount.is_read_only { "ro" } else { "rw" };
            let words = PathBuf::from(format!("{} {access}", mount.tag));
            frames.add(Kind::Share, [&words, &mount.path]);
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

    fn check_files_stay_in_view(&self, directory: &Path) -> Result<()> {
        let mut mounts = self.mounts.iter();
        let covering = mounts.find(|mount| directory.starts_with(&mount.path));
        match (covering, self.files.first()) {
            (Some(mount), Some(file)) => Err(Error::Invalid(format!(
                "the share at {} would hide the copy of {}; put that in the shared directory, and \
                 do not copy it in",
                mount.path.display(),
                file.display()
            ))),
            _ => Ok(()),
        }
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
