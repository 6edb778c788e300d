//! Decides whether a reference means a directory, an archive or a registry.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::error::{Error, Result};
use super::name::Name;

pub const OCI_INDEX: &str = "index.json";
pub const DOCKER_MANIFEST: &str = "manifest.json";

pub enum Reference {
    Directory(Local),
    Archive(Local, Metadata),
    Registry(Name),
}

pub struct Local {
    /// It is canonical.
    pub path: PathBuf,
    pub tag: Option<String>,
}

impl Local {
    /// The reference in full.
    pub fn name(&self) -> Vec<u8> {
        let mut name = self.path.as_os_str().as_bytes().to_vec();
        if let Some(tag) = &self.tag {
            name.push(b':');
            name.extend(tag.bytes());
        }
        name
    }
}

impl Reference {
    pub fn parse(reference: &OsStr) -> Result<Self> {
        let refuse = |problem| Error::Reference {
            reference: reference.display().to_string(),
            problem,
        };
        let bytes = reference.as_bytes();
        // Both a path and a tag may have colons, so the longest path that exists wins.
        let colons = (0..bytes.len()).rev().filter(|&index| bytes[index] == b':');
        for end in [bytes.len()].into_iter().chain(colons) {
            let path = Path::new(OsStr::from_bytes(&bytes[..end]));
            let unreadable = |cause| Error::file("read", path, cause);
            let metadata = match fs::metadata(path) {
                Ok(metadata) => metadata,
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied && is_path(bytes) => {
                    return Err(unreadable(cause));
                }
                Err(_) => continue,
            };
            let tag = bytes.get(end + 1..).map(String::from_utf8_lossy);
            let is_layout = metadata.is_dir()
                && (path.join(OCI_INDEX).exists() || path.join(DOCKER_MANIFEST).exists());
            if !is_layout && !metadata.is_file() {
                // A project's `debian` directory does not stand in the way of `debian:12`.
                if tag.is_some() && !is_path(bytes) {
                    continue;
                }
                return Err(refuse(if metadata.is_dir() {
                    "it is a directory without index.json; name an OCI layout, or add a tag to mean a registry's image"
                } else {
                    "it is no regular file; save the archive to a file first"
                }));
            }
            let local = Local {
                path: path.canonicalize().map_err(unreadable)?,
                tag: tag.map(String::from),
            };
            if is_layout {
                return Ok(Self::Directory(local));
            }
            return Ok(Self::Archive(local, metadata));
        }
        if is_path(bytes) {
            return Err(refuse("there is no such file or directory; check the path"));
        }
        let name = reference.to_str().and_then(Name::parse);
        name.map(Self::Registry).ok_or_else(|| {
            refuse("no such path exists, and a registry's name has the form [HOST/]name[:TAG][@DIGEST]")
        })
    }
}

/// Whether the user surely meant a path, so that a misspelt one is not sent to a registry.
fn is_path(reference: &[u8]) -> bool {
    let untagged = reference
        .split(|&byte| byte == b':')
        .next()
        .unwrap_or(reference);
    let endings = [".tar", ".tgz", ".tar.gz", ".tar.zst"];
    reference.starts_with(b"/")
        || reference.starts_with(b".")
        || endings
            .iter()
            .any(|ending| untagged.ends_with(ending.as_bytes()))
}
