//! Chooses the kernel that a guest boots.

use std::env;
use std::path::{Path, PathBuf};

use tallyvm::{Config, ConfigBuilder, Error, InstalledKernel, Result};

use crate::notify::notify;

/// Where an administrator and a package install the small kernel.
const SYSTEM_DATA: [&str; 2] = ["/usr/local/share", "/usr/share"];
const SMALL_KERNEL: &str = "tallyvm/vmlinux";

/// A kernel, by the reason that it was chosen.
pub enum GuestKernel {
    Named(PathBuf),
    Small(PathBuf),
    Distribution(InstalledKernel),
}

impl GuestKernel {
    /// `named` is the user's choice, if there is one. This writes nothing.
    pub fn find(named: Option<&Path>) -> Result<Self> {
        if let Some(path) = named {
            return Ok(Self::Named(path.into()));
        }
        let own = base_directory("XDG_DATA_HOME", ".local/share");
        let directories = own.into_iter().chain(SYSTEM_DATA.map(PathBuf::from));
        let mut paths = directories.map(|directory| directory.join(SMALL_KERNEL));
        match paths.find(|path| path.is_file()) {
            Some(path) => Ok(Self::Small(path)),
            None => InstalledKernel::find().map(Self::Distribution),
        }
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Named(path) | Self::Small(path) => path,
            Self::Distribution(kernel) => &kernel.image,
        }
    }
}

/// Starts describing a machine that boots `kernel`, or else the best one that is installed.
pub fn builder(kernel: Option<&Path>) -> Result<ConfigBuilder> {
    Ok(match GuestKernel::find(kernel)? {
        GuestKernel::Named(path) | GuestKernel::Small(path) => Config::builder(path),
        GuestKernel::Distribution(kernel) => unpack(&kernel).unwrap_or(kernel).builder(),
    })
}

/// The directory for all that tallyvm caches, unless the user has no home. It may not exist yet.
pub fn cache_directory() -> Option<PathBuf> {
    Some(base_directory("XDG_CACHE_HOME", ".cache")?.join("tallyvm"))
}

fn unpack(kernel: &InstalledKernel) -> Option<InstalledKernel> {
    let problem = match cache_directory().map(|cache| kernel.unpacked(cache.join("kernels"))) {
        Some(Ok(unpacked)) => return Some(unpacked),
        // The boot will fail for the same reason, and say so.
        Some(Err(Error::Kernel { .. })) => return None,
        Some(Err(Error::File { path, .. }))
            if path == kernel.image || path.starts_with(&kernel.modules) =>
        {
            return None;
        }
        Some(Err(error)) => error.to_string(),
        None => "there is no home directory to cache its kernel in".into(),
    };
    notify(format!(
        "the guest starts slowly: {problem}; set XDG_CACHE_HOME to a directory that you can write to"
    ));
    None
}

/// By the XDG Base Directory Specification, a variable counts only if its path is absolute.
fn base_directory(variable: &str, in_home: &str) -> Option<PathBuf> {
    let absolute = |name| Some(PathBuf::from(env::var_os(name)?)).filter(|it| it.is_absolute());
    absolute(variable).or_else(|| Some(absolute("HOME")?.join(in_home)))
}
