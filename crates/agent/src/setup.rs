//! Prepares the guest as the setup file in its initramfs describes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use tallyvm_protocol::{Kind, SETUP, receive};

use crate::ffi::{self, ENODEV};
use crate::files::{make_directory, make_parent, move_entries};
use crate::sys::{self, context};
use crate::users::UserName;
use crate::{etc, network, root, shares};

/// The settings from the setup file that apply to every request.
#[derive(Default)]
pub struct Setup {
    programs: BTreeMap<PathBuf, Program>,
    pub environment: BTreeMap<PathBuf, PathBuf>,
    pub uses_sockets: bool,
    pub max_file_size: u64,
    pub user: Option<UserName>,
    /// The working directory and those above it, as far as they had to be made.
    pub new_directories: Vec<PathBuf>,
}

/// How to start a program that the host named when it built the initramfs.
#[derive(Default)]
struct Program {
    /// The path of the host's copy. It is empty if the host did not have the program.
    path: PathBuf,
    /// The root disk's own copy, which is preferred to the host's.
    on_disk: Option<PathBuf>,
    /// The dynamic loader for `path`, and the directories of its libraries.
    loader: Option<(PathBuf, PathBuf)>,
}

/// Splits a payload at its NUL into two fields. A missing field is empty.
pub fn fields(payload: &[u8]) -> (PathBuf, PathBuf) {
    let mut fields = payload.split(|&byte| byte == 0);
    let mut field = || PathBuf::from(OsStr::from_bytes(fields.next().unwrap_or_default()));
    (field(), field())
}

pub fn user_name(name: &Path, groups: &Path) -> UserName {
    UserName {
        name: name.to_string_lossy().into(),
        groups: groups.to_string_lossy().into(),
    }
}

impl Setup {
    /// Carries out each frame of the setup file, and returns the settings for later requests.
    pub fn apply() -> io::Result<Self> {
        let mut setup = Self::default();
        let mut program = Program::default();
        let mut umask = None;
        let contents = fs::read(SETUP)?;
        let mut frames = contents.as_slice();
        while !frames.is_empty() {
            let (kind, payload) = receive(&mut frames)?;
            let (first, second) = fields(&payload);
            match kind {
                Kind::Module => {
                    let action = format!("cannot load {first:?}; is it this kernel's?");
                    match sys::load_module(&first) {
                        // A module for a feature that the processor lacks fails with ENODEV.
                        Err(error) if error.raw_os_error() == Some(ENODEV) => {}
                        result => result.map_err(context(&action))?,
                    }
                }
                Kind::SwitchRoot => {
                    root::switch(&first.to_string_lossy(), &second.to_string_lossy())?;
                }
                Kind::Share => {
                    let words = first.to_string_lossy();
                    let (tag, access) = words.split_once(' ').unwrap_or_default();
                    shares::mount_over_working_directory(tag, &second, access == "ro")?;
                }
                Kind::MoveIn => move_entries(&first, Path::new("."))
                    .map_err(context("cannot put the files in the working directory"))?,
                Kind::User => setup.user = Some(user_name(&first, &second)),
                Kind::Umask => {
                    let mask = u32::from_str_radix(&first.to_string_lossy(), 8);
                    umask = Some(mask.map_err(io::Error::other)?);
                }
                Kind::Link => {
                    make_parent(&first);
                    // If the user's own initrd has this name already, its file stays.
                    _ = symlink(second, first);
                }
                Kind::Interface => {
                    let name = first.to_string_lossy();
                    let addresses = second.to_string_lossy();
                    let addresses: Vec<_> = addresses.split(' ').flat_map(str::parse).collect();
                    let action = format!("cannot set {name} up (CONFIG_INET, CONFIG_VIRTIO_NET)");
                    network::bring_up(&name, &addresses).map_err(context(&action))?;
                }
                Kind::Candidate => {
                    if program.on_disk.is_none() && first.is_file() {
                        program.on_disk = Some(first);
                    }
                }
                Kind::Loader => program.loader = Some((first, second)),
                Kind::Program => {
                    program.path = second;
                    setup.programs.insert(first, std::mem::take(&mut program));
                }
                Kind::Directory => {
                    let action = format!("cannot enter the working directory {first:?}");
                    setup.new_directories = make_directory(&first).map_err(context(&action))?;
                    env::set_current_dir(&first).map_err(context(&action))?;
                }
                Kind::Variable => {
                    setup.environment.insert(first, second);
                }
                Kind::UseSockets => setup.uses_sockets = true,
                Kind::MaxFileSize => {
                    let size = first.to_string_lossy().parse();
                    setup.max_file_size = size.map_err(io::Error::other)?;
                }
                Kind::Resolver => etc::add_name_servers(&first.to_string_lossy()),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        // It comes last, so that any user can enter the directories that were made above.
        if let Some(mask) = umask {
            ffi::umask(mask);
        }
        Ok(setup)
    }

    /// Returns the command that starts `name`, or `None` if there is no such program. A name that
    /// is not in the setup file is looked up as a shell would look it up.
    pub fn command(&self, name: &Path, search_path: Option<&PathBuf>) -> Option<Command> {
        // The path must be absolute, because the command may get another working directory.
        let command_for = |path: &Path| Some(Command::new(std::path::absolute(path).ok()?));
        let mut command = match self.programs.get(name) {
            Some(Program {
                on_disk: Some(path),
                ..
            }) => command_for(path)?,
            Some(Program {
                path,
                loader: Some((loader, libraries)),
                ..
            }) => {
                let mut command = command_for(loader)?;
                command.arg("--library-path").arg(libraries);
                command.arg("--argv0").arg(name);
                command.arg(std::path::absolute(path).ok()?);
                command
            }
            Some(program) => command_for(&program.path)?,
            None if name.as_os_str().as_bytes().contains(&b'/') => {
                if !name.exists() {
                    return None;
                }
                command_for(name)?
            }
            None => {
                let path = env::split_paths(search_path?)
                    .map(|directory| directory.join(name))
                    .find(|path| is_executable(path))?;
                command_for(&path)?
            }
        };
        command.arg0(name);
        Some(command)
    }
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
