//! Sets up a guest whose root is an image or the host's own, under an overlay that keeps all changes
//! in memory. Such a root has its own programs and libraries, so none is copied in.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::process::{getegid, geteuid, getgroups};
use tallyvm_protocol::{Frames, HOST_FILES, Kind};

use crate::archive::Archive;
use crate::environment::STANDARD_PATH;
use crate::error::{Context, Result};
use crate::tree::STANDARD_LINKS;
use crate::working_files::{self, Placement};

/// Where the files for the working directory wait until the root is in place.
const STAGING: &str = ".tallyvm-files";
/// An unprivileged file server shows this group for every one but its own.
const OVERFLOW_GROUP: u32 = 65534;

/// A root under an overlay, and how its programs start.
#[derive(Clone, Debug, Default)]
pub struct Overlay {
    /// The tag of the shared directory that is the root. Without one, the first disk is.
    pub share_tag: Option<String>,
    /// The programs' variables. They get a `PATH` if these lack one.
    pub environment: Vec<(OsString, OsString)>,
    /// Who runs the programs, as `USER[:GROUP]`. By default it is root.
    pub user: Option<String>,
    /// Further groups of that user's.
    pub groups: Vec<u32>,
    /// The mask for new files' permissions, in octal digits.
    pub umask: Option<String>,
    /// The programs' working directory, unless the caller chooses another.
    pub working_directory: PathBuf,
}

impl Overlay {
    /// Programs start as this process's children would.
    pub fn like_this_process(share_tag: String) -> Result<Self> {
        let groups = getgroups().map_err(Into::into).context("list our groups")?;
        let mut groups = Vec::from_iter(groups.iter().map(|group| group.as_raw()));
        // The guest then lets the host decide whether one of our groups may use a file.
        if !geteuid().is_root() {
            groups.push(OVERFLOW_GROUP);
        }
        // The system call can only read the mask by changing it.
        let status = fs::read_to_string("/proc/self/status").context("read /proc/self/status")?;
        let umask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
        Ok(Self {
            share_tag: Some(share_tag),
            environment: env::vars_os().collect(),
            user: Some(format!("{}:{}", geteuid().as_raw(), getegid().as_raw())),
            groups,
            umask: umask.map(|digits| digits.trim().into()),
            working_directory: env::current_dir().context("find the working directory")?,
        })
    }

    /// Adds the frames that switch to this root, and put `files` in `directory`.
    pub(crate) fn prepare(
        &self,
        frames: &mut Frames,
        archive: &mut Archive,
        files: &[PathBuf],
        directory: &Path,
    ) -> Result<()> {
        let tag = self.share_tag.as_deref().unwrap_or_default();
        frames.add(Kind::SwitchRoot, ["overlay", tag]);
        for (name, target) in STANDARD_LINKS {
            frames.add(Kind::Link, [name, target]);
        }
        frames.add(Kind::Directory, [directory]);

        let staging = Path::new("/").join(STAGING);
        for added in working_files::add(archive, &staging, files, Placement::Staged)? {
            // Such a program is found by its name alone, as it is without an overlay.
            if added.given.is_some()
                && added.file.is_executable()
                && let Ok(name) = added.stored.strip_prefix(&staging)
            {
                frames.add(Kind::Program, [name, &directory.join(name)]);
            }
        }
        if !files.is_empty() {
            archive.directories.insert(staging);
            frames.add(Kind::MoveIn, [Path::new(HOST_FILES).join(STAGING)]);
        }

        frames.add(Kind::Variable, ["PATH", &STANDARD_PATH.join(":")]);
        for (name, value) in &self.environment {
            frames.add::<&OsStr>(Kind::Variable, [name.as_ref(), value.as_ref()]);
        }
        let groups = Vec::from_iter(self.groups.iter().map(u32::to_string));
        let user = self.user.as_deref().unwrap_or("0");
        frames.add(Kind::User, [user, &groups.join(",")]);
        if let Some(umask) = &self.umask {
            frames.add(Kind::Umask, [umask]);
        }
        Ok(())
    }
}
