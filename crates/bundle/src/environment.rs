//! Finds programs on the host's `PATH`, and makes the guest's environment variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::tree::canonical_file;

pub const STANDARD_PATH: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];

/// The name and value of each environment variable.
pub type Environment = Vec<(&'static str, OsString)>;

#[derive(Default)]
pub struct ProgramFinder {
    /// The directories outside [`STANDARD_PATH`] in which programs were found.
    pub extra_directories: Vec<PathBuf>,
}

impl ProgramFinder {
    /// Looks for a program as a shell would: a name with a slash is a path, and any other name is
    /// looked up on `PATH`.
    pub fn find(&mut self, name: &OsStr) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            // If we cannot tell whether it exists, opening it will say why.
            return fs::exists(name).unwrap_or(true).then(|| name.into());
        }
        let list = env::var_os("PATH").unwrap_or_else(|| STANDARD_PATH.join(":").into());
        let directory = env::split_paths(&list)
            .map(|directory| Path::new(".").join(directory))
            .find(|directory| is_program(&directory.join(name)))?;
        let path = directory.join(name);
        if !STANDARD_PATH.map(Path::new).contains(&directory.as_path()) {
            self.extra_directories.push(directory);
        }
        Some(path)
    }
}

fn is_program(path: &Path) -> bool {
    canonical_file(path).is_ok_and(|file| file.is_executable())
}

/// Returns the variables that every guest has. `extra_directories` come first on its `PATH`.
pub fn standard_environment(extra_directories: &[PathBuf]) -> Environment {
    let mut path = extra_directories.to_vec();
    path.extend(STANDARD_PATH.map(PathBuf::from));
    path.push(".".into());
    vec![("HOME", "/root".into()), ("PATH", join_paths(&path))]
}

/// Joins directories with colons. Unlike [`env::join_paths`], it refuses none.
pub fn join_paths(directories: &[PathBuf]) -> OsString {
    let directories: Vec<_> = directories.iter().map(|path| path.as_os_str()).collect();
    directories.join(OsStr::new(":"))
}
