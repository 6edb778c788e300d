//! Turns the settings for shares into the guest's root and mounts.

use std::path::{self, Path, PathBuf};
use std::{env, fs, io};

use tallyvm_bundle::{Mount, Overlay, Root, RootDisk};

use super::virtiofsd::find_virtiofsd;
use crate::config::{ConfigBuilder, Share};
use crate::error::{Context, Result, invalid};

const SHARE: &str = "share";

impl ConfigBuilder {
    /// Adds the host's files if they are wanted, and makes every share's paths absolute.
    pub(super) fn resolve_shares(&mut self) -> Result<()> {
        if self.has_host_fs {
            let mut root = Share::new("/");
            root.read_only = true;
            root.is_cached = true;
            let own = env::current_dir().context("find the working directory")?;
            let mut own = Share::new(own);
            own.is_trusted = true;
            let own = Some(own).filter(|share| share.directory != Path::new("/"));
            // They come first, so that the caller's own shares cover them.
            self.machine
                .shares
                .splice(..0, [root].into_iter().chain(own));
            // One that is in the working directory is in its place already.
            self.files
                .retain(|file| file.strip_prefix(".").unwrap_or(file).iter().count() > 1);
            if let Some(file) = self.files.first() {
                return invalid(format!(
                    "the guest has all of the host's files at their own paths; do not copy {} in",
                    file.display()
                ));
            }
        }
        for share in &mut self.machine.shares {
            resolve(share)?;
        }
        // A directory must be mounted before those inside it.
        let depth = |share: &Share| guest_path(share).components().count();
        self.machine.shares.sort_by_key(depth);
        if self.machine.shares.iter().filter(|it| it.is_root()).count() > 1 {
            return invalid("two shares are both the guest's root; give one another path".into());
        }
        if !self.machine.shares.is_empty() {
            self.machine.virtiofsd = find_virtiofsd()?;
        }
        Ok(())
    }

    pub(super) fn root(&self) -> Result<Root> {
        let share = self.machine.shares.first().filter(|share| share.is_root());
        let drive = self.machine.drives.first().filter(|drive| drive.root);
        Ok(match (share, &self.image, drive) {
            _ if self.has_host_fs => Root::Overlay(Overlay::like_this_process(Share::tag(0))?),
            (Some(share), ..) => Root::Disk(RootDisk {
                is_read_only: share.read_only,
                share_tag: Some(Share::tag(0)),
            }),
            (None, Some(image), _) => Root::Overlay(image.clone()),
            (None, None, Some(drive)) => Root::Disk(RootDisk {
                is_read_only: drive.read_only,
                share_tag: None,
            }),
            (None, None, None) => Root::Initramfs,
        })
    }

    pub(super) fn mounts(&self) -> Vec<Mount> {
        let shares = self.machine.shares.iter().enumerate();
        let mount = |(index, share): (usize, &Share)| Mount {
            tag: Share::tag(index),
            path: guest_path(share).into(),
            is_read_only: share.read_only,
        };
        shares.filter(|(_, it)| !it.is_root()).map(mount).collect()
    }
}

fn guest_path(share: &Share) -> &Path {
    share.guest_path.as_deref().unwrap_or(&share.directory)
}

fn resolve(share: &mut Share) -> Result<()> {
    let given = &share.directory;
    let directory = fs::canonicalize(given).file_context(SHARE, given)?;
    if !directory.is_dir() {
        let cause = io::Error::other("it is not a directory; share the one that holds it");
        return Err(cause).file_context(SHARE, given);
    }
    let has_dots = |path: &Path| path.iter().any(|name| name == "..");
    let holds_working_directory = || env::current_dir().is_ok_and(|it| it.starts_with(&directory));
    let guest_path: PathBuf = match share.guest_path.take() {
        Some(path) if path.is_relative() || has_dots(&path) => {
            return invalid(format!(
                "a share cannot be at {} in the guest; give an absolute path without ..",
                path.display()
            ));
        }
        Some(path) => path,
        // The guest's working directory has its canonical path.
        None if has_dots(given) || holds_working_directory() => directory.clone(),
        // It keeps the name that it was given, even if that is a link's.
        None => path::absolute(given).file_context(SHARE, given)?,
    };
    share.directory = directory;
    share.guest_path = Some(guest_path);
    Ok(())
}
