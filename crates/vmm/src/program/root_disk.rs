//! A program whose root is a disk.
//!
//! Nothing is copied onto the disk, and nothing of it is hidden. The host's files stay in view
//! beside it, and a program of the host's keeps to its own loader and libraries.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tallyvm_protocol::{HOST_FILES, Kind};

use super::Frames;
use super::archive::MOUNT_POINTS;
use super::bundle::{
    Bundle, LAST_LIBRARY_DIRECTORIES, STANDARD_PATH, search_list, standard_environment,
};
use super::setup::add_places;
use crate::Drive;
use crate::error::{Error, Result};

pub fn prepare(
    bundle: &mut Bundle,
    programs: &[OsString],
    root: &Drive,
    frames: &mut Frames,
) -> Result<()> {
    frames.add(Kind::SwitchRoot, [if root.read_only { "ro" } else { "rw" }]);
    for name in programs {
        add_program(bundle, name, frames)?;
    }
    add_places(frames, bundle, beside_disk, standard_environment(&[]));
    Ok(())
}

fn add_program(bundle: &mut Bundle, name: &OsStr, frames: &mut Frames) -> Result<()> {
    let candidates = match name.as_bytes() {
        [b'/', ..] => vec![name.into()],
        bytes if bytes.contains(&b'/') || bundle.is_in_working_directory(name) => vec![],
        _ => STANDARD_PATH
            .map(|directory| Path::new(directory).join(name))
            .into(),
    };
    let hosts = match bundle.add_program(name) {
        Err(Error::ProgramNotFound(_) | Error::ProgramCannotRun { .. })
            if !candidates.is_empty() =>
        {
            None
        }
        result => Some(result?),
    };
    for path in candidates {
        frames.add::<PathBuf>(Kind::Candidate, [path]);
    }
    if let Some(fields) = hosts.as_ref().and_then(|path| loader(bundle, path)) {
        frames.add(Kind::Loader, fields);
    }
    let path = hosts.as_deref().map(beside_disk).unwrap_or_default();
    frames.add(Kind::Program, [name, path.as_ref()]);
    Ok(())
}

fn loader(bundle: &Bundle, program: &Path) -> Option<[OsString; 2]> {
    let name = bundle.directory.join(program);
    let loader = bundle
        .loaders
        .get(bundle.links.get(&name).unwrap_or(&name))?;
    let directories = bundle.library_directories.iter().map(PathBuf::as_path);
    let directories = directories.chain([Path::new(LAST_LIBRARY_DIRECTORIES[0])]);
    let libraries = Vec::from_iter(directories.map(beside_disk));
    Some([beside_disk(loader).into(), search_list(&libraries)])
}

/// Where a path of the initramfs is after the switch. The mounts and the working directory follow.
fn beside_disk(path: &Path) -> PathBuf {
    match path.strip_prefix("/") {
        Ok(rest) if !MOUNT_POINTS.iter().any(|mount| path.starts_with(mount)) => {
            Path::new(HOST_FILES).join(rest)
        }
        _ => path.into(),
    }
}
