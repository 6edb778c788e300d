//! The lab's kernels. All but the debug kernel come from one build tree, so each costs only what
//! sets it apart.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::progress::{progress, step};
use crate::series::Series;
use crate::sources::link_tree;
use crate::tool::{self, Tool};
use crate::{Lab, Variant, packages};

/// The modules of [`Variant::Modules`] in the order in which they load: name, and path in the build.
const MODULES: [(&str, &str); 3] = [
    ("irqbypass", "virt/lib/irqbypass.ko"),
    ("kvm", "arch/x86/kvm/kvm.ko"),
    ("kvm_intel", "arch/x86/kvm/kvm-intel.ko"),
];

/// A built kernel.
#[derive(Debug)]
pub struct Kernel {
    directory: PathBuf,
}

impl Kernel {
    /// The kernel as a stripped ELF file.
    pub fn vmlinux(&self) -> PathBuf {
        self.directory.join("vmlinux")
    }

    /// The kernel as a bzImage. Only [`Variant::Stock`] has one.
    pub fn bzimage(&self) -> PathBuf {
        self.directory.join("bzImage")
    }

    /// Its `System.map`.
    pub(crate) fn symbols(&self) -> PathBuf {
        self.directory.join("System.map")
    }

    /// Each module's name and file, in the order in which they load.
    pub(crate) fn modules(&self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        let modules = MODULES
            .iter()
            .map(|(name, _)| (*name, self.directory.join(name).with_extension("ko")));
        modules.filter(|(_, file)| file.exists())
    }
}

impl Lab {
    /// The kernel of a variant, with the patches and configuration now in the checkout.
    pub fn kernel(&self, variant: Variant) -> Result<Kernel> {
        let series = variant.series()?;
        let config = variant.config()?;
        let key = series
            .add_to(self.linux_archive()?.key)
            .with(&config)
            .with_all(variant.targets());
        let directory = self.cache.entry("kernel", &key, |entry| {
            let tree = self.build_tree(variant)?;
            step(
                &format!("building the {variant:?} kernel").to_lowercase(),
                || {
                    tree.prepare(&series, &config)?;
                    tree.make(variant.targets())?;
                    tree.collect(entry)
                },
            )
        })?;
        Ok(Kernel { directory })
    }

    /// Waits for the sole use of the variant's build tree.
    pub(crate) fn build_tree(&self, variant: Variant) -> Result<BuildTree<'_>> {
        packages::require(&self.cache, packages::BUILD)?;
        let pristine = self.linux_source(Variant::Stock)?;
        let key = match variant {
            // It shares no object with the others, and they should not wait for its long build.
            Variant::Debug => self.linux_archive()?.key.with("debug"),
            _ => self.linux_archive()?.key,
        };
        let source = self
            .cache
            .entry("linux-build", &key, |tree| link_tree(&pristine, tree))?;
        let lock = self.cache.lock("linux-build", &key)?;
        // Nearly every file depends on whether KVM is a module. Directly below the source, both
        // builds see the same relative paths, so ccache shares what does not really differ.
        let objects = source.join(match variant {
            Variant::Modules => "build-modules",
            _ => "build-builtin",
        });
        Ok(BuildTree {
            lab: self,
            variant,
            pristine,
            source,
            objects,
            lock,
        })
    }
}

/// The persistent build tree, locked.
pub struct BuildTree<'a> {
    lab: &'a Lab,
    variant: Variant,
    pristine: PathBuf,
    source: PathBuf,
    objects: PathBuf,
    lock: File,
}

impl BuildTree<'_> {
    /// Brings the source to `series` and the configuration to `config`.
    pub fn prepare(&self, series: &Series, config: &str) -> Result<()> {
        fs::create_dir_all(&self.objects)?;
        if self.unfinished_marker().exists() {
            // A killed compiler leaves half a file that looks up to date. Only the stamps in
            // include/config stay, since they are all that tells of a changed option.
            let mut find = Command::new("find");
            find.arg(&self.objects)
                .arg("-newer")
                .arg(self.unfinished_marker());
            find.args([
                "-type",
                "f",
                "-not",
                "-path",
                "*/include/config/*",
                "-delete",
            ])
            .run()?;
        }
        series.check_out(&self.pristine, &self.source)?;
        fs::write(self.objects.join("wanted.config"), config)?;
        self.make(["KCONFIG_ALLCONFIG=wanted.config", "allnoconfig"])?;
        let lost = lost_options(config, &fs::read_to_string(self.objects.join(".config"))?);
        ensure!(
            lost.is_empty(),
            "this kernel does not take {}; mend crates/lab/kernel-config",
            lost.join(", ")
        );
        Ok(())
    }

    pub fn make(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        File::create(self.unfinished_marker())?;
        let mut make = tool::make(&self.lab.cache)?;
        make.arg("CC=ccache gcc")
            .args(arguments)
            .current_dir(&self.source)
            .env("KBUILD_OUTPUT", &self.objects)
            .env("KBUILD_BUILD_TIMESTAMP", "1970-01-01")
            .env("KBUILD_BUILD_USER", "lab")
            .env("KBUILD_BUILD_HOST", "tallyvm")
            .env("KBUILD_BUILD_VERSION", "1")
            // Should make outlive us, it keeps the tree locked.
            .stdin(self.lock.try_clone()?);
        let output = make.finish()?;
        if output.status.code().is_some() {
            fs::remove_file(self.unfinished_marker())?;
        }
        make.judge(&output)?;
        let warnings = String::from_utf8_lossy(&output.stderr);
        warnings
            .lines()
            .filter(|line| !line.contains("override: reassigning"))
            .for_each(progress);
        Ok(())
    }

    fn unfinished_marker(&self) -> PathBuf {
        self.objects.with_extension("unfinished")
    }

    fn collect(&self, entry: &Path) -> Result<()> {
        Command::new("strip")
            .arg("-o")
            .args([entry.join("vmlinux"), self.objects.join("vmlinux")])
            .run()?;
        let copy = |from, to: &str| fs::copy(self.objects.join(from), entry.join(to));
        copy("System.map", "System.map")?;
        copy(".config", "config")?;
        if self.variant == Variant::Stock {
            copy("arch/x86/boot/bzImage", "bzImage")?;
        }
        if self.variant == Variant::Modules {
            for (name, path) in MODULES {
                copy(path, &format!("{name}.ko"))?;
            }
        }
        Ok(())
    }
}

/// The settings in `wanted` that Kconfig dropped, as it silently does when a dependency is missing.
fn lost_options(wanted: &str, actual: &str) -> Vec<String> {
    let settings = wanted
        .lines()
        .filter_map(|line| line.trim().split_once('='));
    let last_settings: BTreeMap<_, _> = settings
        .filter(|(name, _)| name.starts_with("CONFIG_"))
        .collect();
    let lines = last_settings
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    lines
        .filter(|line| !actual.lines().any(|actual| actual == line))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropped_options_are_noticed_and_later_settings_win() {
        let wanted = "# a=b\nCONFIG_A=y\r\nCONFIG_B=y\nCONFIG_C=y\nCONFIG_A=m\n";
        let actual = "CONFIG_A=m\n# CONFIG_B is not set\nCONFIG_C=y\n";
        assert_eq!(lost_options(wanted, actual), ["CONFIG_B=y"]);
    }
}
