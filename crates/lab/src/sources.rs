//! The source archives of Linux and Bochs, and the trees unpacked from them.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::progress::step;
use crate::tool::Tool;
use crate::{Key, Lab, Variant, debian, packages};

/// The names of Debian's packages, as regular expressions.
const IMAGE: &str = r"^linux-binary-unsigned-7\.3.*-cloud-amd64$";
const BASE: &str = r"^linux-base-7\.3.*-cloud-amd64$";
const MODULES: &str = r"^linux-modules-7\.3.*-cloud-amd64$";

/// A tar archive with one directory at its top.
pub struct Archive {
    path: PathBuf,
    /// Stands for the archive's content.
    pub key: Key,
}

impl Archive {
    /// Unpacks the top directory's content, among which must be `landmark`, into `directory`.
    pub fn unpack(&self, directory: &Path, landmark: &str) -> Result<()> {
        let mut tar = Command::new("tar");
        tar.args([
            "--extract",
            "--force-local",
            "--no-same-owner",
            "--strip-components=1",
            "--file",
        ]);
        tar.arg(std::path::absolute(&self.path)?)
            .current_dir(directory)
            .run()?;
        ensure!(
            directory.join(landmark).exists(),
            "{} is the wrong archive: it has no {landmark}",
            self.path.display()
        );
        Ok(())
    }
}

impl Lab {
    pub(crate) fn linux_archive(&self) -> Result<Archive> {
        let download = || {
            self.download("the source of Linux 7.3", |to| {
                debian::packaged_file(
                    &self.cache,
                    debian::BACKPORTS,
                    r"^linux-source-7\.3$",
                    "linux-source-*.tar.*",
                    to,
                )
            })
            .context(
                "no Linux source; name an archive from kernel.org in TALLYVM_LAB_LINUX_ARCHIVE",
            )
        };
        self.archive(
            self.settings
                .linux_archive
                .clone()
                .map_or_else(download, Ok)?,
        )
    }

    pub(crate) fn bochs_archive(&self) -> Result<Archive> {
        let download = || {
            self.download("the source of Bochs 3.0", |to| {
                debian::upstream_archive(&self.cache, "bochs", "3.0+dfsg", to)
            })
            .context("no Bochs source; name a release archive in TALLYVM_LAB_BOCHS_ARCHIVE")
        };
        self.archive(
            self.settings
                .bochs_archive
                .clone()
                .map_or_else(download, Ok)?,
        )
    }

    /// Debian's own build of Linux 7.3 for virtual machines, a bzImage.
    pub fn debian_kernel(&self) -> Result<PathBuf> {
        self.download("Debian's Linux 7.3 image", |to| {
            debian::packaged_file(&self.cache, debian::BACKPORTS, IMAGE, "vmlinuz*", to)
        })
    }

    /// The same with its modules and configuration, as a tar archive to unpack at a host's root.
    pub fn debian_kernel_installed(&self) -> Result<PathBuf> {
        self.download(
            "Debian's Linux 7.3 with its modules and configuration",
            |to| debian::installed_kernel(&self.cache, &[BASE, IMAGE, MODULES], to),
        )
    }

    /// The Linux source tree of a variant. It is shared: build elsewhere, and change nothing in it.
    pub fn linux_source(&self, variant: Variant) -> Result<PathBuf> {
        let archive = self.linux_archive()?;
        let pristine = self.cache.entry("linux-source", &archive.key, |tree| {
            packages::require(&self.cache, packages::BUILD)?;
            step("unpacking Linux", || archive.unpack(tree, "arch/x86/kvm"))
        })?;
        let series = variant.series()?;
        if series.patches().is_empty() {
            return Ok(pristine);
        }
        self.cache
            .entry("linux-patched", &series.add_to(archive.key), |tree| {
                link_tree(&pristine, tree)?;
                series.apply(tree)
            })
    }

    pub(crate) fn download(
        &self,
        what: &str,
        save_as: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self
            .cache
            .entry("download", &Key::default().with(what), |entry| {
                step(&format!("downloading {what}"), || {
                    save_as(&entry.join("file"))
                })
            })?;
        Ok(entry.join("file"))
    }

    pub(crate) fn archive(&self, path: PathBuf) -> Result<Archive> {
        let cannot_read = || format!("cannot read {}", path.display());
        let mut file = File::open(&path).with_context(cannot_read)?;
        // Hashing Linux anew for each run would take longer than all else before the boot.
        let status = file.metadata()?;
        let identity = Key::default()
            .with(path.as_os_str().as_bytes())
            .with(status.ino().to_le_bytes());
        let identity =
            identity.with_all([status.ctime(), status.ctime_nsec()].map(i64::to_le_bytes));
        let entry = self.cache.entry("digest", &identity, |entry| {
            let mut hash = Sha256::new();
            io::copy(&mut file, &mut hash).with_context(cannot_read)?;
            Ok(fs::write(entry.join("sha256"), hash.finalize())?)
        })?;
        let key = Key::default().with(fs::read(entry.join("sha256"))?);
        Ok(Archive { path, key })
    }
}

/// Copies a tree by hard links. Files in the copy may be replaced, but never written to.
pub fn link_tree(from: &Path, to: &Path) -> Result<()> {
    Command::new("cp")
        .args(["--archive", "--link", "--no-target-directory"])
        .args([from, to])
        .run()?;
    Ok(())
}
