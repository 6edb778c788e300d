//! What a guest with an agent boots with: the host's files, and the frames that set them up.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use tallyvm_protocol::Kind;

use super::bundle::Bundle;
use super::{Archive, Frames, is_named_like_perf, resolver, root_disk};
use crate::error::{Context, Error, Result};
use crate::{Interface, Machine};

/// What the caller wants in the guest.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub programs: Vec<OsString>,
    pub files: Vec<PathBuf>,
}

impl Contents {
    /// The kernel's `modules` are loaded first, in their order.
    pub fn pack(&self, modules: &[PathBuf], machine: &Machine) -> Result<Archive> {
        let host_directory = env::current_dir().context("find the working directory")?;
        let (mut bundle, mut frames) = (Bundle::new(&host_directory), Frames::default());
        for path in modules {
            frames.add(Kind::Module, [bundle.add_module(path)?]);
        }
        for path in &self.files {
            bundle.add_to_working_directory(path)?;
        }
        match machine.drives.iter().find(|drive| drive.root) {
            Some(root) => root_disk::prepare(&mut bundle, &self.programs, root, &mut frames)?,
            None => {
                for name in &self.programs {
                    frames.add(Kind::Program, [name.as_ref(), &*bundle.add_program(name)?]);
                }
                add_places(&mut frames, &bundle, Path::to_owned, bundle.environment());
            }
        }
        add_interfaces(&mut frames, &machine.interfaces);
        frames.add(Kind::MaxFileSize, [machine.memory().to_string()]);
        // A command may start perf through a script.
        if self.files.iter().any(|path| is_named_like_perf(path)) {
            frames.add::<&OsStr>(Kind::UseSockets, []);
        }
        bundle.archive.setup =
            (frames.finish()).map_err(|problem| Error::Config(problem.into()))?;
        Ok(bundle.archive)
    }
}

/// Sets the working directory, the links and the variables up. `place` says where a path of the
/// archive's is to be found.
pub fn add_places(
    frames: &mut Frames,
    bundle: &Bundle,
    place: impl Fn(&Path) -> PathBuf,
    environment: Vec<(&str, OsString)>,
) {
    frames.add(Kind::Directory, [place(&bundle.directory)]);
    for (name, target) in &bundle.links {
        frames.add(Kind::Link, [place(name), place(target)]);
    }
    for (name, value) in environment {
        frames.add(Kind::Variable, [name.into(), value]);
    }
}

fn add_interfaces(frames: &mut Frames, interfaces: &[Interface]) {
    let mut addresses = interfaces.iter().flat_map(|interface| &interface.ipv4);
    if addresses.any(|ip| ip.gateway.is_some())
        && let Some(lines) = resolver::of_host()
    {
        frames.add(Kind::Resolver, [lines]);
    }
    for (index, interface) in interfaces.iter().enumerate() {
        let addresses = interface
            .ipv4
            .iter()
            .flat_map(|ip| [ip.address, ip.mask()].into_iter().chain(ip.gateway));
        let addresses = Vec::from_iter(addresses.map(|address| address.to_string())).join(" ");
        frames.add(Kind::Interface, [format!("eth{index}"), addresses]);
    }
}
