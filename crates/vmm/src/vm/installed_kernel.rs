//! The distribution's kernel, whose drivers are modules.

use std::fs;
use std::path::{Path, PathBuf};

use super::initcalls;
use crate::config::ConfigBuilder;
use crate::error::{Error, Result};

pub const INDEX: &str = "modules.dep";

/// A kernel that is installed on the host, and so can boot a guest too.
///
/// ```no_run
/// # use tallyvm::{Config, InstalledKernel};
/// let kernel = InstalledKernel::find()?;
/// let config = Config::builder(kernel.image).modules(kernel.modules).program("true").build()?;
/// # Ok::<(), tallyvm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InstalledKernel {
    /// Its bzImage.
    pub image: PathBuf,
    /// Its directory under `/lib/modules`.
    pub modules: PathBuf,
    /// False only if it is known to load modules whose signatures it cannot check.
    pub(super) needs_keys: bool,
}

impl InstalledKernel {
    /// The running kernel if its files are there, and else the one whose modules were last indexed.
    pub fn find() -> Result<Self> {
        let running = rustix::system::uname();
        Self::under(Path::new("/"), &running.release().to_string_lossy()).ok_or_else(|| {
            Error::Config(
                "no kernel to boot, since none is in /boot and /lib/modules; install your \
                 distribution's, or name one"
                    .into(),
            )
        })
    }

    /// Starts describing a machine that boots this kernel and loads its modules.
    ///
    /// The built-in kernel arguments then also skip the steps of the boot that this guest has no
    /// use for. To skip none, give [`ConfigBuilder::cmdline`] the argument `initcall_blacklist=`.
    pub fn builder(&self) -> ConfigBuilder {
        let mut builder = ConfigBuilder::new(self.image.clone()).modules(&self.modules);
        builder.spare_initcalls = initcalls::spare(self.needs_keys);
        builder
    }

    fn under(root: &Path, running: &str) -> Option<Self> {
        let ranked = |entry: fs::DirEntry| {
            let modules = entry.path();
            let release = entry.file_name().into_string().ok()?;
            let indexed = fs::metadata(modules.join(INDEX)).ok()?.modified().ok()?;
            let in_boot = root.join(format!("boot/vmlinuz-{release}"));
            let image = [modules.join("vmlinuz"), in_boot]
                .into_iter()
                .find(|it| it.is_file())?;
            Some((
                (release == running, indexed, release),
                Self {
                    image,
                    modules,
                    needs_keys: true,
                },
            ))
        };
        let releases = fs::read_dir(root.join("lib/modules")).ok()?.flatten();
        Some(releases.filter_map(ranked).max_by(|a, b| a.0.cmp(&b.0))?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_running_kernel_wins_if_it_is_whole() {
        let root = tempfile::tempdir().unwrap();
        for file in [
            "lib/modules/1/modules.dep",
            "boot/vmlinuz-1",
            "lib/modules/2/modules.dep",
            "lib/modules/2/vmlinuz",
            "lib/modules/3/modules.dep",
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let image = |running| InstalledKernel::under(root.path(), running).unwrap().image;
        assert!(image("1").ends_with("boot/vmlinuz-1"));
        assert!(image("3").ends_with("2/vmlinuz"));
    }
}
