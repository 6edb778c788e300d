//! Prepares the guest as its initramfs describes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::files::make_parent;
use crate::protocol::{self, Kind};
use crate::sys::{self, because};
use crate::{disks, etc, network};

/// What all programs start from.
#[derive(Default)]
pub struct Setup {
    programs: BTreeMap<PathBuf, Program>,
    pub environment: BTreeMap<PathBuf, PathBuf>,
    pub uses_sockets: bool,
    pub max_file_size: u64,
}

/// What a name that the host knew of stands for.
#[derive(Default)]
struct Program {
    /// Empty if the host did not have it.
    path: PathBuf,
    /// What the root disk has in its place.
    on_disk: Option<PathBuf>,
    /// The loader for `path`, and where it finds libraries.
    loader: Option<(PathBuf, PathBuf)>,
}

/// The parts of a payload before and after its NUL.
pub fn fields(payload: &[u8]) -> (PathBuf, PathBuf) {
    let mut fields = payload.split(|&byte| byte == 0);
    let mut field = || PathBuf::from(OsStr::from_bytes(fields.next().unwrap_or_default()));
    (field(), field())
}

impl Setup {
    pub fn obey() -> io::Result<Self> {
        let (mut setup, mut program) = (Self::default(), Program::default());
        let mut frames = &fs::read(protocol::SETUP)?[..];
        while !frames.is_empty() {
            let (kind, payload) = protocol::receive(&mut frames)?;
            let (first, second) = fields(&payload);
            match kind {
                Kind::Module => {
                    let action = format!("cannot load {first:?}; is it this kernel's?");
                    match sys::load_module(&first) {
                        // A module for a feature that the processor lacks says this.
                        Err(error) if error.raw_os_error() == Some(sys::ENODEV) => {}
                        result => result.map_err(because(&action))?,
                    }
                }
                Kind::SwitchRoot => disks::switch_root(first == Path::new("ro"))?,
                Kind::Link => {
                    make_parent(&first);
                    // The user's own initrd may have the name already, and then it wins.
                    _ = symlink(second, first);
                }
                Kind::Interface => {
                    let (name, addresses) = (first.to_string_lossy(), second.to_string_lossy());
                    let addresses = Vec::from_iter(addresses.split(' ').flat_map(str::parse));
                    let action = format!("cannot set {name} up (CONFIG_INET, CONFIG_VIRTIO_NET)");
                    network::bring_up(&name, &addresses).map_err(because(&action))?;
                }
                Kind::Candidate => {
                    program.on_disk = program.on_disk.or(first.is_file().then_some(first));
                }
                Kind::Loader => program.loader = Some((first, second)),
                Kind::Program => {
                    program.path = second;
                    setup.programs.insert(first, std::mem::take(&mut program));
                }
                Kind::Directory => {
                    fs::create_dir_all(&first)?;
                    env::set_current_dir(first)?;
                }
                Kind::Variable => _ = setup.environment.insert(first, second),
                Kind::UseSockets => setup.uses_sockets = true,
                Kind::MaxFileSize => {
                    let size = first.to_string_lossy().parse();
                    setup.max_file_size = size.map_err(io::Error::other)?;
                }
                Kind::Resolver => etc::add_name_servers(&first.to_string_lossy()),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(setup)
    }

    /// How to start the program of this name. Any but the host's is looked for as a shell would.
    pub fn command(&self, name: &Path, search_list: Option<&PathBuf>) -> Option<Command> {
        // The command may have another working directory than the one that a path is relative to.
        let at = |path: &Path| Some(Command::new(std::path::absolute(path).ok()?));
        let mut command = match self.programs.get(name) {
            Some(Program {
                on_disk: Some(path),
                ..
            }) => at(path)?,
            Some(Program {
                path,
                loader: Some((loader, libraries)),
                ..
            }) => {
                let mut command = at(loader)?;
                command.arg("--library-path").arg(libraries);
                command.arg("--argv0").arg(name);
                command.arg(std::path::absolute(path).ok()?);
                command
            }
            Some(program) => at(&program.path)?,
            None if name.as_os_str().as_bytes().contains(&b'/') => {
                name.exists().then(|| at(name))??
            }
            None => at(&env::split_paths(search_list?)
                .map(|directory| directory.join(name))
                .find(|path| is_executable(path))?)?,
        };
        command.arg0(name);
        Some(command)
    }
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
